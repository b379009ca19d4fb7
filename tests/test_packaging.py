"""What users install and deploy."""

import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT, environment


@pytest.mark.parametrize(
    ("platform", "machine", "expected"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("win32", "ARM64", "onnxruntime"),
    ],
)
def test_each_platform_gets_exactly_one_onnxruntime(platform, machine, expected):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    machine = {"sys_platform": platform, "platform_machine": machine}
    runtimes = {r.name for r in wanted if "onnxruntime" in r.name and r.marker.evaluate(machine)}
    assert runtimes == {expected}


def test_the_wheel_serves_the_shipped_model_outside_the_checkout(tmp_path, start_server):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    script = "from oodguard.bundle import Bundle; print(Bundle.open('clothing').path)"
    found = subprocess.check_output(
        [sys.executable, "-c", script], env=environment(PYTHONPATH=str(site)), text=True
    )
    assert Path(found.strip()) == site / "oodguard" / "models" / "clothing"
    server = start_server(bundle="clothing", PYTHONPATH=str(site))
    assert [server.http.get(path).status_code for path in ("/", "/static/page.js")] == [200, 200]
    assert (site / "oodguard_training" / "templates" / "fit.html").is_file()


@pytest.mark.parametrize("override", [[], ["-f", "docker/compose.gpu.yml"]])
def test_compose_is_valid_and_publishes_on_loopback_only(program, override):
    command = [program("docker-compose"), "-f", "docker-compose.yml", *override, "config"]
    output = subprocess.check_output([*command, "--format", "json"], cwd=ROOT, env=environment())
    services = json.loads(output)["services"]
    hosts = {port["host_ip"] for service in services.values() for port in service["ports"]}
    assert hosts == {"127.0.0.1"}
    assert ("deploy" in services["oodguard"]) == bool(override)
    grafana = services["grafana"]["environment"]
    assert grafana["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert grafana["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"
