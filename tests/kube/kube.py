"""Drives the test cluster, and releases of the chart in it, as a user would."""

import base64
import contextlib
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stock import wait_for

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts" / "orderlymq"
CLUSTER = ROOT / "tests" / "kube" / "cluster"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orderlymq"
TOOLS = Path(os.environ.get("KUBE_CLUSTER_DIR") or CACHE / "kube") / "tools" / "bin"
BINARY = Path(os.environ.get("ORDERLY_BIN") or ROOT / "target" / "debug" / "orderly").resolve()
OLDEST = ROOT / "tests" / "oldest"
"""Builds the oldest version that can be upgraded, and prints the folder that has its binary and chart."""
INSIDE = [str(CLUSTER), "exec"]
"""Runs a command on the cluster's network, with its kubeconfig."""
TOPIC, GROUP = "topic.orderlymq.io", "consumergroup.orderlymq.io"
WAIT = "--timeout=180s"


class Failed(AssertionError):
    """A command's failure, with all that it printed."""


def run(*command, stdin: str | None = None) -> str:
    command = [str(word) for word in command]
    done = subprocess.run(command, input=stdin or "", capture_output=True, text=True, timeout=400)
    if done.returncode:
        raise Failed(f"{' '.join(command)} ended with {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def kubectl(*arguments, stdin: str | None = None) -> str:
    return run(*INSIDE, "kubectl", *arguments, stdin=stdin)


def load_image(name: str, binary: Path = BINARY):
    with tempfile.TemporaryDirectory() as scratch:
        run("strip", "-o", f"{scratch}/orderly", binary)
        run(CLUSTER, "image", name, f"{scratch}/orderly")


@contextlib.contextmanager
def running_cluster():
    """An empty cluster that has the binary as the image orderlymq:test. A second caller waits for the first."""
    TOOLS.parents[1].mkdir(parents=True, exist_ok=True)
    with (TOOLS.parents[1] / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            for step in ["install", "down", "up"]:
                run(CLUSTER, step)
            load_image("orderlymq:test")
            yield
        finally:
            run(CLUSTER, "down")


@contextlib.contextmanager
def dropping(hook: str, *matches: str):
    """Drops packets inside the cluster: at the hook "input" those for the node, at "forward" those between pods."""
    rules = "".join(f"add rule ip cut c {match} drop;" for match in matches)
    run(*INSIDE, "nft", f"add table ip cut; add chain ip cut c {{ type filter hook {hook} priority -10; }};{rules}")
    try:
        yield
    finally:
        run(*INSIDE, "nft", "delete table ip cut")


def fetch(url: str, body: str = "", **headers: str) -> str:
    """Makes an HTTP request from inside the cluster's network."""
    script = (
        "import json, sys, urllib.request as web; url, headers = sys.argv[1:];"
        "print(web.urlopen(web.Request(url, sys.stdin.buffer.read() or None, json.loads(headers))).read().decode())"
    )
    return run(*INSIDE, sys.executable, "-c", script, url, json.dumps(headers), stdin=body)


def topic(name: str, queues: int = 4, **spec) -> dict:
    return resource("Topic", name, {"queues": queues, **spec})


def group(name: str, *topics: str, **spec) -> dict:
    return resource("ConsumerGroup", name, {"topics": list(topics), **spec})


def resource(kind: str, name: str, spec: dict) -> dict:
    return {"apiVersion": "orderlymq.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def as_list(resources) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(resources)})


class Namespace:
    """A namespace that admits only pods of the restricted Pod Security level."""

    def __init__(self, name: str):
        self.namespace = name
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        kubectl("apply", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))

    def kubectl(self, *arguments, stdin: str | None = None) -> str:
        return kubectl("--namespace", self.namespace, *arguments, stdin=stdin)

    def shell(self, script: str) -> str:
        """Runs commands at the top of the checkout, as a user whose current namespace is this one."""
        tools = [f'{tool}() {{ command {tool} -n {self.namespace} "$@"; }}' for tool in ["kubectl", "helm"]]
        return run(*INSIDE, "env", "-C", ROOT, "bash", "-euc", "\n".join([*tools, script]))

    def get(self, *what: str) -> dict:
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def apply(self, *resources: dict):
        self.kubectl("apply", "-f-", stdin=as_list(resources))

    def declare(self, *resources: dict):
        """Applies resources, and waits until they are Ready."""
        self.apply(*resources)
        self.kubectl("wait", "--for=condition=Ready", WAIT, "-f-", stdin=as_list(resources))

    def status(self, kind: str, name: str) -> dict:
        return self.get(kind, name)["status"]

    def wait_status(self, kind: str, name: str, **fields) -> dict:
        def reached():
            status = self.status(kind, name)
            return all(status.get(field) == value for field, value in fields.items()) and status

        return wait_for(f"{name} to show {fields}", reached)

    def wait_condition(self, kind: str, name: str, condition: str, reason: str) -> dict:
        def reached():
            conditions = self.status(kind, name).get("conditions", [])
            return next((each for each in conditions if (each["type"], each["reason"]) == (condition, reason)), None)

        return wait_for(f"{name} to show {condition} with reason {reason}", reached)

    def wait_event(self, about: str, reason: str, saying: str = "") -> str:
        def found():
            events = self.get("events", f"--field-selector=involvedObject.name={about},reason={reason}")["items"]
            return next((event["message"] for event in events if saying in event["message"]), None)

        return wait_for(f"an event {reason} about {about}", found)


class Release(Namespace):
    """`values` are as for `--set`, with `__` for a dot. Each `helm` call keeps those that succeeded before."""

    def __init__(self, namespace: str, name: str = "orderlymq", **values):
        super().__init__(namespace)
        self.name = name
        self.host = f"{name}.{namespace}.svc"
        self.address = f"{self.host}:9876"
        # The one node has two cores to give out.
        self.values = {"image__tag": "test", "broker__resources__requests__cpu": "10m", **values}

    def __enter__(self):
        self.deploy()
        return self

    def __exit__(self, *_):
        self.helm("uninstall", self.name)

    def helm(self, *arguments) -> str:
        return run(*INSIDE, "helm", "--namespace", self.namespace, *arguments)

    def deploy(self, chart: Path = CHART, **changes) -> str:
        values = self.values | changes
        flags = [f"--set-json={key.replace('__', '.')}={json.dumps(value)}" for key, value in values.items()]
        notes = self.helm("upgrade", "--install", self.name, chart, "--wait", WAIT, *flags)
        self.values = values
        return notes

    def secret(self, suffix: str) -> dict[str, str]:
        data = self.get("secret", f"{self.name}-{suffix}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def credentials(self) -> dict[str, str]:
        """The applications' user, as options of a stock client."""
        secret = self.secret("auth")
        return {key: secret[key] for key in ["accessKey", "secretKey"]}

    def command(self, user: str = "admin") -> list[str]:
        """Runs `orderly` as a client inside the cluster would."""
        secret = self.secret("auth")
        key = secret["adminSecretKey" if user == "admin" else "secretKey"]
        variables = [f"ORDERLY_SERVER={self.address}", f"ORDERLY_ACCESS_KEY={user}", f"ORDERLY_SECRET_KEY={key}"]
        return [*INSIDE, "env", *variables, str(BINARY)]

    def orderly(self, *arguments, stdin: str | None = None) -> str:
        return run(*self.command(), *arguments, stdin=stdin)

    def exec(self, *arguments) -> str:
        """Runs `orderly` in the operator's pod."""
        return self.kubectl("exec", f"deploy/{self.name}-operator", "--", "orderly", *arguments)

    def send(self, to: str, bodies, key: str = "order-1"):
        self.orderly("send", to, "--key", key, stdin="".join(f"{body}\n" for body in bodies))

    def consume(self, source: str, as_group: str, count: int) -> list[str]:
        return self.orderly("consume", source, "--group", as_group, "--count", count).splitlines()

    def post(self, path: str, body: dict) -> dict:
        """Makes one call of the HTTP API as the applications' user."""
        token = ":".join(self.credentials().values())
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        return json.loads(fetch(f"http://{self.host}:8080{path}", json.dumps(body), **headers))

    def pods(self, component: str = "broker") -> list[dict]:
        selector = f"orderlymq.io/release={self.name},app.kubernetes.io/component={component}"
        return [pod for pod in self.get("pods", "-l", selector)["items"] if "deletionTimestamp" not in pod["metadata"]]

    def placement(self, of: str) -> list[dict]:
        """As the brokers give it now, where status may be seconds behind."""
        return json.loads(self.orderly("get", "topic", of, "-o", "json"))["status"]["placement"]

    def wait_in_sync(self, of: str, replicas: int = 3) -> str:
        """Returns the leader of the topic's first shard."""

        def leader():
            with contextlib.suppress(Failed):
                shard = self.placement(of)[0]
                return shard.get("replicasInSync") == f"{replicas}/{replicas}" and shard["leader"]

        found = wait_for("the replicas to be in sync", leader)
        self.kubectl("rollout", "status", f"statefulset/{found.rsplit('-', 1)[0]}", WAIT)
        return found

    def container(self, pod: str) -> str:
        return self.get("pod", pod)["status"]["containerStatuses"][0]["containerID"]

    def crash(self, pod: str):
        """Kills a pod's process, and replaces the pod so that repeated crashes meet no back-off."""
        run(CLUSTER, "kill", self.container(pod))
        self.kubectl("delete", "pod", pod, "--wait=false", "--grace-period=1")

    def roll(self, shard: int = 0):
        self.kubectl("rollout", "restart", f"statefulset/{self.name}-{shard}")
        self.kubectl("rollout", "status", f"statefulset/{self.name}-{shard}", WAIT)

    def scale(self, workload: str, replicas: int):
        """Scales `deployment/…` or `statefulset/…`, and waits until exactly so many pods are left."""
        self.kubectl("scale", workload, f"--replicas={replicas}")
        prefix = f"pod/{workload.split('/')[1]}-"
        wait_for(f"{workload} to scale", lambda: self.kubectl("get", "pods", "-oname").count(prefix) == replicas)
