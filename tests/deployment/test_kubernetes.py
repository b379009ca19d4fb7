import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from oodguard.server.connections import DRAIN_SECONDS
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
    assert set(options) <= {*Settings.model_fields, "ld_library_path"}
    assert all("secretKeyRef" in options[name]["valueFrom"] for name in ("admin_token", "state"))
    stopping = int(options["linger_seconds"]["value"]) + DRAIN_SECONDS
    assert pod["terminationGracePeriodSeconds"] > stopping
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")


@pytest.mark.parametrize("image", ["oodguard", "registry.example:5000/team/oodguard"])
def test_the_gpu_overlay_keeps_its_image_and_needs_no_spare_gpu(program, tmp_path, image):
    folder, kustomize = tmp_path / "kubernetes", program("kustomize")
    shutil.copytree(ROOT / "docker/kubernetes", folder)
    edit = [kustomize, "edit", "set", "image", f"oodguard={image}"]
    subprocess.run(edit, cwd=folder / "base", check=True)
    built = yaml.safe_load_all(subprocess.check_output([kustomize, "build", folder / "gpu"]))
    spec = next(each["spec"] for each in built if each["kind"] == "Deployment")
    [container] = spec["template"]["spec"]["containers"]
    assert container["image"] == f"{image}:0.1.0-cuda"
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"} in container["env"]
