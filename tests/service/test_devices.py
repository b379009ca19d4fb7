"""Choosing a graph and a device. CUDA's part is played by the CPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oodguard import Guard
from oodguard.bundle.files import MODEL, PROBES
from oodguard.errors import BundleError, DeviceError
from oodguard.runtime import cuda_driver, sessions
from tests.support.pictures import flat
from tests.support.processes import oodguard
from tests.support.toy import FINITE_GRAPH, GRAPH, write_toy_bundle

LEVELS = (30, 120, 220)
UNRUNNABLE = GRAPH.replace("Div(mean, mean)", "NoSuchOperator(mean)")


def off_by(amount):
    return FINITE_GRAPH.replace("{10.0}", f"{{10.0}}, float off = {{{amount}}}").replace(
        "Identity(mean)", "Add(mean, off)"
    )


def pretend_cuda(patch):
    patch.setattr(cuda_driver, "require_cuda", lambda: None)
    patch.setattr(sessions.CudaSession, "provider", sessions.CPU)


@pytest.fixture
def cuda(monkeypatch):
    pretend_cuda(monkeypatch)


@pytest.fixture(scope="module")
def on_cuda(toy_bundle):
    with pytest.MonkeyPatch.context() as patch:
        pretend_cuda(patch)
        return Guard.load(toy_bundle, "cuda")


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 255), min_size=1, max_size=70), min_size=1, max_size=6))
def test_padded_batches_from_many_threads_give_each_image_its_own_score(on_cuda, batches):
    pixels = [np.stack([np.full((16, 16, 3), n, np.uint8) for n in levels]) for levels in batches]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(on_cuda.engine.run, pixels))
    assert [scores.tolist() for _, scores in outputs] == batches


def test_only_the_warmed_batch_sizes_reach_the_device(cuda, tmp_path):
    tells_size = FINITE_GRAPH.replace(
        "score = Identity(mean)",
        "shape = Shape(mean)\n size = Cast<to = 1>(shape)\n score = Expand(size, shape)",
    )
    engine = Guard.load(write_toy_bundle(tmp_path / "toy", graph=tells_size), "cuda").engine
    sizes = [engine.run(np.zeros((n, 16, 16, 3), np.uint8))[1][-1] for n in (1, 2, 4, 5, 17, 35)]
    assert sizes == [1, 4, 4, 16, 32, 4]


def test_a_stream_of_images_is_judged_in_order_on_cuda(on_cuda):
    levels = [1 + index % 255 for index in range(300)]
    assert [each.ood_score for each in on_cuda.predict_many(map(flat, levels))] == levels


def test_the_first_variant_that_reproduces_the_probes_is_served(cuda, tmp_path):
    variants = {"a.onnx": UNRUNNABLE, "b.onnx": off_by(0.6), "c.onnx": off_by(0.25)}
    path = write_toy_bundle(tmp_path / "toy", probe_levels=LEVELS, variants=variants)
    guard = Guard.load(path)
    assert (guard.engine.device, guard.variant) == ("cuda", "c.onnx")
    assert guard.predict(flat(9)).ood_score == 9.25
    assert Guard.load(path, "cpu").variant == MODEL
    (path / "c.onnx").unlink()
    assert Guard.load(path).variant == MODEL


def test_a_gpu_that_gives_other_scores_is_not_used(cuda, tmp_path, monkeypatch):
    run = sessions.CudaSession.run
    monkeypatch.setattr(sessions.CudaSession, "run", lambda *given: [x + 1 for x in run(*given)])
    path = write_toy_bundle(tmp_path / "toy", probe_levels=LEVELS)
    with pytest.raises(DeviceError, match=r"scores a probe 31, not 30 ± 0\.5"):
        Guard.load(path, "cuda")
    engine = Guard.load(path).engine
    assert engine.device == "cpu"
    assert "scores a probe 31" in engine.device_note


@pytest.mark.parametrize(
    ("graph", "levels"),
    [(off_by(0.6), LEVELS), (GRAPH, (0,)), (GRAPH.replace("10.0", "11.0"), LEVELS)],
)
def test_a_bundle_that_reproduces_no_probe_is_not_served(tmp_path, graph, levels):
    path = write_toy_bundle(tmp_path / "toy", graph=graph, probe_levels=levels)
    result = oodguard("serve", path, "--port=0", f"--state={tmp_path / 'state'}")
    assert result.returncode != 0
    assert "threshold would not hold" in result.stderr


def test_a_slow_graph_gets_every_core_only_while_it_runs_alone(toy_bundle, monkeypatch):
    monkeypatch.setattr(sessions, "SLOW_RUN_SECONDS", 0)
    monkeypatch.setattr(sessions, "usable_cores", lambda: 3)
    engine, pixels = Guard.load(toy_bundle, "cpu").engine, np.full((1, 16, 16, 3), 7, np.uint8)
    run, threads = sessions.ort.InferenceSession.run, []

    def overlapped_once(session, *given):
        threads.append(session.get_session_options().intra_op_num_threads)
        if len(threads) == 1:
            engine.run(pixels)
        return run(session, *given)

    monkeypatch.setattr(sessions.ort.InferenceSession, "run", overlapped_once)
    assert [engine.run(pixels)[1].item() for _ in range(2)] == [7, 7]
    assert threads == [3, 1, 3]


def test_the_probes_cannot_be_deleted(tmp_path):
    path = write_toy_bundle(tmp_path / "toy", probe_levels=LEVELS)
    (path / PROBES).unlink()
    with pytest.raises(BundleError, match=r"probes\.npy cannot be read"):
        Guard.load(path)


def test_cuda_that_only_pretends_to_work_is_noticed(toy_bundle, monkeypatch):
    monkeypatch.setattr(cuda_driver, "require_cuda", lambda: None)
    monkeypatch.setattr(sessions.CudaSession, "provider", (sessions.CPU, {}))
    with pytest.raises(DeviceError, match="its libraries did not load"):
        Guard.load(toy_bundle, "cuda")
    automatic = Guard.load(toy_bundle, "auto").engine
    assert automatic.device == "cpu"
    assert "CUDA is not usable" in automatic.device_note


def test_an_int8_graph_runs_on_the_cpu_unless_cuda_is_demanded(cuda, tmp_path):
    rounded = FINITE_GRAPH.replace("{10.0}", "{10.0}, float step = {1.0}").replace(
        "score = Identity(mean)",
        "whole = QuantizeLinear(mean, step)\n score = DequantizeLinear(whole, step)",
    )
    path = write_toy_bundle(tmp_path / "toy", graph=rounded)
    engine = Guard.load(path).engine
    assert engine.device == "cpu"
    assert "is an int8 graph" in engine.device_note
    assert Guard.load(path, "cuda").engine.device == "cuda"


def pretend_driver(patch, version, capability):
    def write(reference, value):
        reference._obj.value = value

    driver = Mock()
    driver.cuInit.return_value = 0
    driver.cuDriverGetVersion = lambda into: write(into, version)
    driver.cuDeviceGetAttribute = lambda into, which, _: write(into, capability[which - 75])
    load = cuda_driver.ctypes.CDLL
    patch.setattr(
        cuda_driver.ctypes, "CDLL", lambda name: driver if "libcuda.so" in name else load(name)
    )


needs_cuda_provider = pytest.mark.skipif(
    cuda_driver.CUDA not in sessions.ort.get_available_providers(), reason="a CPU-only onnxruntime"
)


@needs_cuda_provider
@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [(12040, (9, 0), "supports CUDA 12.*580"), (13000, (7, 0), "compute capability 7.0")],
)
def test_an_old_driver_or_gpu_is_named(toy_bundle, monkeypatch, version, capability, reason):
    pretend_driver(monkeypatch, version, capability)
    with pytest.raises(DeviceError, match=reason):
        Guard.load(toy_bundle, "cuda")


@needs_cuda_provider
def test_missing_cuda_libraries_leave_standard_output_to_the_verdicts(monkeypatch, capfd):
    pretend_driver(monkeypatch, 13000, (9, 0))
    monkeypatch.setattr(sessions.ort, "preload_dlls", lambda: print("Failed to load libcublas"))
    cuda_driver.require_cuda()
    assert capfd.readouterr().out == ""
