"""What can be checked of the chart and the manifests without a cluster."""

import os
import re

import pytest
import yaml
from kube import CHART, ROOT, TOOLS, Failed, run
from manual import sample

pytestmark = pytest.mark.usefixtures("tools")

EVERYTHING = [
    "--set=monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,tls.required=true",
    "--set=broker.shards=2,broker.zones={a,b},broker.requireSeparateNodes=true,watchNamespaces={*}",
    "--set=external.type=NodePort,external.addresses={mq.example:30001,mq.example:30002},external.nodePorts={30001,30002}",
    "--set=networkPolicy.clients[0].podSelector.matchLabels.app=shop,broker.podLabels.team=shop",
]


def render(*flags: str) -> str:
    return run(TOOLS / "helm", "template", "orderlymq", CHART, "--namespace=orderlymq", *flags)


def objects(kind: str, *flags: str) -> list[dict]:
    return [each for each in yaml.safe_load_all(render(*flags)) if each and each["kind"] == kind]


@pytest.mark.parametrize("flags", [[], EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_lints(flags):
    run(TOOLS / "helm", "lint", "--strict", CHART, *flags)


def test_the_plain_install_is_current():
    path = ROOT / "manifests" / "install.yaml"
    heading = "# Generated from the chart by `UPDATE=1 tests/run kube -- -k plain_install`. See docs/kubernetes.md.\n"
    text = heading + render("--set=crds.install=false", "--skip-tests")
    if "UPDATE" in os.environ:
        path.write_text(text)
    assert path.read_text() == text, f"{path} is stale; its first line says how to renew it"


def test_the_manual_installs_as_the_readme_does():
    assert sample("docs/kubernetes.md", "helm install") == sample("README.md", "helm install")


def test_the_manuals_values_for_clients_outside_are_accepted(tmp_path):
    (tmp_path / "values.yaml").write_text(sample("docs/kubernetes.md", "external:"))
    services = objects("Service", "--set=broker.shards=2", f"--values={tmp_path}/values.yaml")
    outside = [each["metadata"]["name"] for each in services if each["spec"].get("type") == "LoadBalancer"]
    assert outside == ["orderlymq-0", "orderlymq-1"]


def test_every_rendering_is_the_same_and_holds_no_secret():
    assert render(*EVERYTHING) == render(*EVERYTHING)
    assert not objects("Secret", *EVERYTHING)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("broker.flush=Async", "needs broker.replicas: 1"),
        ("broker.replicas=2", "replicas"),
        ("broker.featureLevel=-1", "featureLevel"),
        ("broker.featureLevelDelay=soon", "featureLevelDelay"),
        ("broker.replica=3", "replica"),
        ("broker.shards=2,external.addresses={mq.example:9876}", "one address for each"),
        ("fullnameOverride=1st", "begin with a letter"),
    ],
)
def test_unsafe_or_misspelt_values_are_refused(setting, reason):
    with pytest.raises(Failed) as refusal:
        render(f"--set={setting}")
    assert reason in str(refusal.value).split("\n", 1)[1]


def test_values_from_before_feature_levels_get_the_default_delay_and_no_hold():
    assert render("--set=broker.featureLevel=null,broker.featureLevelDelay=null") == render()


def test_each_shard_keeps_its_majority_apart_and_in_its_zone():
    for zone, shard in zip("ab", objects("StatefulSet", *EVERYTHING), strict=True):
        pod = shard["spec"]["template"]["spec"]
        assert pod["nodeSelector"] == {"topology.kubernetes.io/zone": zone}
        [apart] = pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert apart["labelSelector"] == shard["spec"]["selector"]
    assert [budget["spec"]["maxUnavailable"] for budget in objects("PodDisruptionBudget", *EVERYTHING)] == [1, 1]


TROUBLE = {
    "OrderlyMQBlocked": {'group_blocked_seconds{group="g"}': "0+60x60"},
    "OrderlyMQLagGrowing": {'group_lag{group="g"}': "0+100x60", 'group_oldest_seconds{group="g"}': "0+60x60"},
    "OrderlyMQRetrying": {'group_failed_attempts_total{group="g"}': "0+60x60"},
    "OrderlyMQDeadLetters": {'group_dead_letters{group="g"}': "1+0x60"},
    "OrderlyMQNoLeader": {'shard_leader{shard="0"}': "0+0x60"},
    "OrderlyMQReplicasBehind": {'shard_replicas_in_sync{shard="0"}': "2+0x60"},
    "OrderlyMQDiskLow": {'disk_free_bytes{shard="0"}': "10+0x60"},
    "OrderlyMQSendsRefused": {'disk_full{shard="0"}': "1+0x60"},
    "OrderlyMQRetentionHeld": {'topic_retained{group="g"}': "1+0x60"},
    "OrderlyMQOperatorDown": {'operator_leader{pod="p"}': "0+0x60"},
}
CALM = {series: "0+0x60" for trouble in TROUBLE.values() for series in trouble} | {
    'shard_leader{shard="0"}': "1+0x60",
    'shard_replicas_in_sync{shard="0"}': "3+0x60",
    'shard_replicas_wanted{shard="0"}': "3+0x60",
    'disk_free_bytes{shard="0"}': "50+0x60",
    'disk_size_bytes{shard="0"}': "100+0x60",
    'operator_leader{pod="p"}': "1+0x60",
}


def test_each_alert_fires_for_its_trouble_alone_and_has_a_runbook_entry(tmp_path):
    [rules] = objects("PrometheusRule", "--set=monitoring.alerts=true")
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules["spec"]))
    run(TOOLS / "promtool", "check", "rules", tmp_path / "rules.yaml")
    alerts = {rule["alert"] for rule in rules["spec"]["groups"][0]["rules"]}
    assert (
        alerts == set(TROUBLE) == set(re.findall(r"^## (OrderlyMQ\w+)", (ROOT / "docs/runbook.md").read_text(), re.M))
    )

    def scenario(trouble: dict, firing: list[str]) -> dict:
        ours = ',namespace="orderlymq",release="orderlymq"}'
        inputs = [{"series": f"orderlymq_{name[:-1]}{ours}", "values": each} for name, each in (CALM | trouble).items()]
        samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "50m",
            "exp_samples": samples,
        }
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    tests = [scenario({}, []), *(scenario(trouble, [alert]) for alert, trouble in TROUBLE.items())]
    (tmp_path / "tests.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": tests}))
    run(TOOLS / "promtool", "test", "rules", tmp_path / "tests.yaml")


@pytest.mark.parametrize(
    ("observed", "conditions", "health"),
    [
        (-1, [], "Progressing"),
        (1, [("Ready", "True", "Declared")], "Progressing"),
        (2, [("Ready", "True", "Declared"), ("Blocked", "False", "Flowing")], "Healthy"),
        (2, [("Ready", "True", "Declared"), ("Blocked", "True", "Parked")], "Degraded"),
        (2, [("Ready", "False", "TopicMissing")], "Progressing"),
        (2, [("Ready", "False", "Mismatch"), ("Stalled", "True", "Mismatch")], "Degraded"),
        (2, [("Ready", "Unknown", "ReconcilePaused")], "Suspended"),
    ],
)
def test_argo_cd_reads_health_from_the_conditions(observed, conditions, health):
    listed = ", ".join('{{type = "{}", status = "{}", reason = "{}"}}'.format(*each) for each in conditions)
    status = f"{{observedGeneration = {observed}, conditions = {{{listed}}}}}"
    for check in yaml.safe_load((ROOT / "manifests/argocd-health.yaml").read_text())["data"].values():
        program = f"obj = {{metadata = {{generation = 2}}, status = {status}}} print((function() {check} end)().status)"
        assert run("lua5.1", "-", stdin=program).strip() == health
