"""The number of workers, and the pieces by which they share limits and messages."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodguard.errors import OverloadedError, UsageError
from oodguard.runtime.machine import usable_cores, usable_memory
from oodguard.server.protocol.budget import Budget, Gate
from oodguard.server.settings import load_settings
from oodguard.server.workers.count import automatic_count
from oodguard.server.workers.link import Frames, frame

GB = 10**9
THUMBNAILS, FAST, BEST, GPU = 0.0001, 0.002, 0.02, None


@pytest.mark.parametrize(
    ("cores", "memory", "graph", "count"),
    [
        (1, 64 * GB, THUMBNAILS, 1),
        (2, 64 * GB, THUMBNAILS, 2),
        (2, 64 * GB, FAST, 1),
        (2, 64 * GB, GPU, 1),
        (16, 64 * GB, BEST, 1),
        (16, 64 * GB, FAST, 5),
        (16, 64 * GB, GPU, 15),
        (128, 64 * GB, THUMBNAILS, 16),
        (16, GB, THUMBNAILS, 1),
    ],
)
def test_workers_start_only_where_python_is_the_limit(cores, memory, graph, count):
    assert automatic_count(cores, memory, graph) == count


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_a_containers_limits_count_in_place_of_the_machines(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 1_000_000)


@pytest.mark.parametrize("given", ["0", "257", "many"])
def test_a_bad_number_of_workers_is_named(given):
    assert load_settings(workers="auto").workers is None
    with pytest.raises(UsageError, match="workers"):
        load_settings(workers=given)


@given(st.lists(st.binary(max_size=300)), st.integers(1, 400))
def test_messages_survive_any_cut_of_the_stream(messages, step):
    stream, frames = b"".join(map(frame, messages)), Frames()
    pieces = [stream[at : at + step] for at in range(0, len(stream), step)]
    assert [message for piece in pieces for message in frames.feed(piece)] == messages


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40))))
def test_shared_budgets_refuse_as_one_would(takes):
    terms, used = memoryview(bytearray(24)).cast("q"), 0
    budgets = [Budget(100, "full") for _ in terms]
    for own, budget in enumerate(budgets):
        budget.share(terms, own)
    for own, amount in takes:
        if used + amount > 100:
            with pytest.raises(OverloadedError):
                budgets[own].take(amount)
        else:
            budgets[own].take(amount)
            used += amount
        assert [budget.used for budget in budgets] == [used] * 3


def test_a_shared_gate_waits_for_another_process_to_make_room():
    terms, entered = memoryview(bytearray(16)).cast("q"), threading.Event()
    gates = Gate(10), Gate(10)
    for own, gate in enumerate(gates):
        gate.share(terms, own)

    def enter():
        with gates[1].hold(6):
            entered.set()

    with gates[0].hold(6):
        (waiter := threading.Thread(target=enter)).start()
        assert not entered.wait(0.1)
    waiter.join()
    assert (entered.is_set(), list(terms)) == (True, [0, 0])
