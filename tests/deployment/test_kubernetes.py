import subprocess

import kubernetes_validate
import pytest
import yaml

from oodguard.server.run import DRAIN_SECONDS
from oodguard.server.settings import Settings
from tests.support.processes import ROOT


@pytest.mark.parametrize("overlay", ["base", "gpu", "own-models"])
def test_the_manifests_fit_the_schemas_and_the_server(program, server, overlay):
    built = subprocess.check_output(
        [program("kustomize"), "build", ROOT / "docker/kubernetes" / overlay]
    )
    kinds = {resource["kind"]: resource for resource in yaml.safe_load_all(built)}
    assert set(kinds) == {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    for resource in kinds.values():
        kubernetes_validate.validate(resource, "1.33", strict=True)

    template = kinds["Deployment"]["spec"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    assert kinds["Service"]["spec"]["selector"] == labels
    assert kinds["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert pod["enableServiceLinks"] is False

    [container] = pod["containers"]
    options = {each["name"].removeprefix("OODGUARD_").lower(): each for each in container["env"]}
    assert set(options) <= set(Settings.model_fields)
    assert all("secretKeyRef" in options[name]["valueFrom"] for name in ("admin_token", "state"))
    stopping = int(options["linger_seconds"]["value"]) + DRAIN_SECONDS
    assert pod["terminationGracePeriodSeconds"] > stopping
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")
