"""From the oldest version's chart and image to this one's, and back for as long as the feature level allows."""

import json
from pathlib import Path

import pytest
from kube import CHART, OLDEST, TOPIC, WAIT, Failed, Release, fetch, group, load_image, run, topic
from stock import wait_for

REASON = "shard 0 is at feature level 2, and the version to be installed supports only 1"


def test_a_rollback_works_while_the_level_is_held_and_is_refused_once_it_has_risen(cluster):
    oldest = Path(run(OLDEST).strip())
    load_image("orderlymq:oldest", oldest / "orderly")
    release = Release("rollback", image__tag="oldest", broker__replicas=1)

    def upgrade(*values: str):
        flags = [f"--set={value}" for value in values]
        release.helm("upgrade", release.name, CHART, "--reuse-values", "--wait", WAIT, *flags)

    def level() -> int:
        return release.placement("kept")[0]["featureLevel"]

    def pods() -> list:
        return [
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in release.pods()
        ]

    release.deploy(oldest / "charts" / "orderlymq")
    try:
        release.declare(topic("kept"), group("kept", "kept"))
        release.send("kept", ["create"])

        upgrade("image.tag=test", "broker.featureLevel=1", "broker.featureLevelDelay=0s")
        release.send("kept", ["pay"])
        assert level() == 1
        release.helm("rollback", release.name, "1", "--wait", WAIT)
        release.send("kept", ["ship"])

        upgrade("image.tag=test", "broker.featureLevelDelay=0s")
        wait_for(
            "status to show level 2", lambda: release.status(TOPIC, "kept")["placement"][0].get("featureLevel") == 2
        )
        metrics = fetch(f"http://{release.pods()[0]['status']['podIP']}:9090/metrics")
        assert 'orderlymq_shard_feature_level{shard="0"} 2' in metrics
        running, revision = pods(), json.loads(release.helm("status", release.name, "-ojson"))["version"]
        with pytest.raises(Failed, match=REASON):
            upgrade("image.tag=oldest")
        with pytest.raises(Failed, match=REASON):
            release.helm("rollback", release.name, "1", "--wait", WAIT)

        # Helm leaves the refused rollback pending, and the manual says to clear it in this way.
        release.helm("rollback", release.name, revision, "--wait", WAIT)
        assert pods() == running
        assert release.consume("kept", "kept", 3) == ["create", "pay", "ship"]
    finally:
        release.helm("uninstall", release.name)
