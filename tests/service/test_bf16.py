"""Serving a bundle's bf16 variant, and keeping OpenVINO's telemetry off."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from oodguard import Guard
from oodguard.bundle import Bundle
from oodguard.bundle.files import MODEL
from oodguard.images import decode
from oodguard.runtime import bf16, sessions
from oodguard.runtime.engine import Engine
from tests.support.bf16 import PRETEND_SCRIPT, needs_openvino, pretend_bf16
from tests.support.pictures import flat, scene
from tests.support.processes import ROOT, environment, wait_until
from tests.support.toy import FINITE_GRAPH, probes_at, write_toy_bundle

pytestmark = needs_openvino

LEVELS = (20, 40, 60)
# Each attempt is recorded and refused, so a failure of this test sends nothing either.
REFUSE_NETWORK = """
import sys
attempts = []
def refuse(event, arguments):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.fork", "os.posix_spawn")):
        attempts.append(event)
        raise PermissionError(event)
sys.addaudithook(refuse)
"""


def offering_bf16(path, probes=LEVELS):
    variants = {bf16.NAME: probes_at(probes)}
    return write_toy_bundle(path, graph=FINITE_GRAPH, probe_levels=LEVELS, cpu_variants=variants)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    pretend_bf16(monkeypatch)
    return offering_bf16(tmp_path / "toy")


def test_each_image_gets_its_own_outputs_in_any_batch_and_thread(bundle):
    guard, generator = Guard.load(bundle, "cpu"), np.random.default_rng(0)
    assert guard.variant == bf16.NAME
    batches = [generator.integers(0, 256, (n, 16, 16, 3), np.uint8) for n in [1, 3, 8, 21] * 4]
    with ThreadPoolExecutor(6) as pool:
        for pixels, outputs in zip(batches, pool.map(guard.engine.outputs, batches), strict=True):
            assert outputs["score"] == pytest.approx(pixels.mean((1, 2, 3)), rel=1e-4)
            assert outputs["logits"] == pytest.approx(pixels.mean((1, 2)) / 10, rel=1e-4)
            assert outputs["embedding"] == pytest.approx(pixels.mean((2, 3)), rel=1e-4)


def test_a_real_network_stays_close_to_onnx_runtime():
    shipped = Bundle.open("clothing")
    model, spec = shipped.read(MODEL), shipped.manifest.input
    pixels = np.stack([decode(scene(seed), spec) for seed in range(4)])
    exact, rounded = (
        Engine(model, spec, "cpu", bf16=each, spread=False).outputs(pixels)
        for each in (False, True)
    )
    assert list(rounded) == list(exact)
    gaps = (rounded["score"] - exact["score"]) / shipped.calibration.scores.std()
    # Without the instructions, OpenVINO keeps to single precision.
    assert np.abs(gaps).max() < (0.01 if bf16.unavailable() else 1)


@pytest.mark.parametrize("path", ["models/clothing", "tests/fixtures/format-1/models/first"])
def test_a_stored_bundle_that_offers_no_variant_never_gets_one(monkeypatch, path):
    pretend_bf16(monkeypatch)
    assert Guard.load(ROOT / path, "cpu").variant == MODEL


def test_a_processor_without_bf16_serves_the_main_graph(bundle, monkeypatch):
    pretend_bf16(monkeypatch, present=False)
    guard = Guard.load(bundle, "cpu")
    assert (guard.variant, guard.predict(flat(7)).ood_score) == (MODEL, 7)


def test_a_variant_that_misses_its_own_probes_is_passed_over(tmp_path, monkeypatch):
    pretend_bf16(monkeypatch)
    assert Guard.load(offering_bf16(tmp_path / "toy", (20, 40, 62)), "cpu").variant == MODEL


@pytest.mark.parametrize("smallest_that_fails", [1, 2])
def test_a_variant_that_cannot_run_is_passed_over(bundle, monkeypatch, smallest_that_fails):
    run = sessions.Bf16Session.run

    def failing(session, pixels):
        if len(pixels) >= smallest_that_fails:
            raise RuntimeError("no kernel")
        return run(session, pixels)

    monkeypatch.setattr(sessions.Bf16Session, "run", failing)
    monkeypatch.setattr(sessions, "CPU_BATCH_SECONDS", 100)
    assert Guard.load(bundle, "cpu").variant == MODEL


def python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment(**variables), text=True, timeout=120)


def test_a_machine_without_openvino_serves_the_main_graph(bundle):
    script = """
import sys
sys.modules["openvino"] = None
from oodguard import Guard
print(Guard.load(sys.argv[1], "cpu").variant)
"""
    assert python(script, bundle) == f"{MODEL}\n"


@pytest.mark.parametrize("imported_before", [False, True])
def test_openvino_opens_no_socket_and_writes_no_file(bundle, tmp_path, imported_before):
    script = f"""
{REFUSE_NETWORK}{PRETEND_SCRIPT}
import json, numpy, threading
from oodguard import Guard
if {imported_before}:
    import openvino_telemetry.backend
attempts.clear()
guard = Guard.load(sys.argv[1], "cpu")
guard.predict(numpy.full((4, 4, 3), 7, "uint8"))
reporter = sys.modules["openvino.tools.ovc"].telemetry
print(json.dumps([guard.variant, attempts, type(reporter).__module__, "torch" in sys.modules]))
"""
    (home := tmp_path / "home").mkdir()
    # OpenVINO keeps quiet by itself where CI is set, which would hide a fault.
    printed = python(script, bundle, HOME=str(home), TMPDIR=str(home), CI="")
    assert json.loads(printed) == [bf16.NAME, [], "openvino.tools.ovc.telemetry_stub", False]
    assert list(home.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_uses_its_parents_guard_and_loads_its_own(bundle):
    script = f"""
{PRETEND_SCRIPT}
import os, signal, sys, numpy
from oodguard import Guard
guard, image = Guard.load(sys.argv[1], "cpu"), numpy.full((4, 4, 3), 8, "uint8")
list(guard.predict_many([image] * 20))
if os.fork() == 0:
    signal.alarm(60)
    for each in (guard, Guard.load(sys.argv[1], "cpu")):
        print(each.variant, *{{round(v.ood_score) for v in each.predict_many([image] * 20)}})
    del guard, each
    sys.exit()
status = os.wait()[1]
print(round(guard.predict(image).ood_score))
sys.exit(status != 0)
"""
    assert python(script, bundle).splitlines() == [f"{bf16.NAME} 8"] * 2 + ["8"]


def test_a_server_swaps_to_the_variant_and_back(bundle, start_server, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(PRETEND_SCRIPT)
    path = f"{site}:{environment().get('PYTHONPATH', '')}"
    server = start_server(f"--models={tmp_path}", PYTHONPATH=path)

    def serves(variant):
        wait_until(lambda: server.http.get("/model").json()["variant"] == variant, 30)
        return server.predict(flat(8)).json()["ood_score"] == pytest.approx(8, rel=1e-4)

    server.as_admin("POST", "/model/swap", json={"bundle": bundle.name}).raise_for_status()
    assert serves(bf16.NAME)
    server.as_admin("POST", "/model/swap", json={"bundle": None}).raise_for_status()
    assert serves(MODEL)
