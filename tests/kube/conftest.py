import contextlib

import pytest
from kube import CLUSTER, Failed, kubectl, run, running_cluster


@pytest.fixture(scope="session")
def tools():
    run(CLUSTER, "install")


@pytest.fixture(scope="session")
def cluster():
    with running_cluster():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the cluster's state to a failure, since the cluster is gone by the time that anyone reads it."""
    report = yield
    if report.failed and "cluster" in item.fixturenames:
        with contextlib.suppress(Failed):
            report.sections.append(("pods", kubectl("get", "pods", "--all-namespaces", "-owide")))
            report.sections.append(("resources", kubectl("get", "orderlymq", "--all-namespaces", "-owide")))
            for line in kubectl("get", "pods", "--all-namespaces", "--no-headers").splitlines():
                namespace, pod = line.split()[:2]
                with contextlib.suppress(Failed):
                    report.sections.append((f"{namespace}/{pod}", kubectl("logs", "-n", namespace, pod, "--tail=25")))
    return report
