import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from oodguard import Guard
from oodguard.errors import ImageError, ScoreError
from oodguard.runtime.machine import Cores, usable_cores
from tests.support.pictures import flat


@pytest.fixture
def guard(toy_bundle):
    return Guard.load(toy_bundle, "cpu")


def test_a_verdict_follows_from_the_graph_and_the_scores(guard):
    verdict = guard.predict(np.full((16, 16, 3), (100, 120, 110), np.uint8))
    assert [each.label for each in verdict.predictions] == ["green", "blue", "red"]
    assert [each.probability for each in verdict.predictions] == pytest.approx(
        softmax([12, 11, 10])
    )
    assert (verdict.label, verdict.confidence) == ("green", verdict.predictions[0].probability)
    assert (verdict.ood_score, verdict.p_value, verdict.rejected) == (110, 91 / 200, False)
    assert (verdict.model, verdict.revision) == ("toy", 1)


def test_a_tie_with_the_kth_score_is_accepted(guard):
    assert not guard.predict(flat(190)).rejected
    assert guard.predict(flat(191)).rejected


def test_a_score_that_is_not_finite_is_an_error(guard):
    with pytest.raises(ScoreError):
        guard.predict(flat(0))


def test_bad_images_keep_their_place_and_fail_no_other(guard):
    outcomes = list(guard.predict_many([flat(5), b"junk", flat(0), flat(7)] * 20))
    assert [verdict.ood_score for verdict in outcomes[0::4] + outcomes[3::4]] == [5] * 20 + [7] * 20
    assert all(isinstance(outcome, ImageError) for outcome in outcomes[1::4])
    assert all(isinstance(outcome, ScoreError) for outcome in outcomes[2::4])


def test_an_endless_stream_is_read_lazily(guard):
    levels = itertools.cycle(range(1, 256))
    verdicts = itertools.islice(guard.predict_many(map(flat, levels)), 3)
    assert [verdict.ood_score for verdict in verdicts] == [1, 2, 3]


def test_images_that_queue_up_are_run_as_batches(guard, monkeypatch):
    run, sizes, busy = guard.engine.outputs, [], threading.Event()

    def slow_run(pixels):
        sizes.append(len(pixels))
        busy.wait()
        return run(pixels)

    monkeypatch.setattr(guard.engine, "outputs", slow_run)
    count = 4 * guard.engine.max_batch * guard.engine.streams
    futures = [guard.batcher.submit(flat(1 + index % 255)) for index in range(count)]
    busy.set()
    assert [future.result().score for future in futures] == [1 + i % 255 for i in range(count)]
    assert 1 < max(sizes) <= guard.engine.max_batch


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_used_guard_still_works_after_a_fork(toy_bundle):
    script = """
import os, signal, sys, time, numpy
from oodguard import Guard
from oodguard.runtime import sessions
sessions.SLOW_RUN_SECONDS = 0
guard, image = Guard.load(sys.argv[1], "cpu"), numpy.full((4, 4, 3), 7, "uint8")
list(guard.predict_many([image] * 20))
time.sleep(0.5)  # until the pool's threads sleep
if os.fork() == 0:
    signal.alarm(20)
    print(guard.predict(image).ood_score, flush=True)
    del guard
    sys.exit()
sys.exit(os.wait()[1] != 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script, toy_bundle]) == b"7.0\n"


@pytest.mark.parametrize(
    ("file", "limited", "unlimited"),
    [("cpu.max", "50000 100000", "max 100000"), ("cpu/cpu.cfs_quota_us", "50000", "-1")],
)
def test_a_container_quota_limits_the_cores(tmp_path, file, limited, unlimited):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / file).write_text(f"{limited}\n")
    assert usable_cores(tmp_path) == 1
    (tmp_path / file).write_text(f"{unlimited}\n")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")


def test_serving_imports_no_torch_and_turns_telemetry_off():
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
import oodguard.cli, oodguard.server.run
oodguard.cli._build_app()
print(sorted({"torch", "timm", "onnx"} & set(sys.modules)), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] 1\n"


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 255), st.sampled_from([8, 64, 200])), max_size=40))
def test_thumbnails_and_photos_submitted_together_each_get_their_own_answer(toy_bundle, wanted):
    guard = Guard.load(toy_bundle, "cpu")
    images = [flat(level, (side, side))[: None if level else 45] for level, side in wanted]
    for future, (level, _) in zip(guard.batcher.submit_together(images), wanted, strict=True):
        if level:
            assert future.result(10).score == pytest.approx(level)
        else:
            assert isinstance(future.exception(10), ImageError)


@pytest.mark.skipif(sys.platform != "linux", reason="sets affinity")
def test_a_busy_thread_keeps_to_a_core_only_if_each_can_have_one():
    allowed = os.sched_getaffinity(0)
    cores = Cores(len(allowed))
    for _ in range(len(allowed) + 1):
        with cores.keep_one():
            assert len(os.sched_getaffinity(0)) == 1
        assert os.sched_getaffinity(0) == allowed
    with Cores(len(allowed) + 1).keep_one():
        assert os.sched_getaffinity(0) == allowed
