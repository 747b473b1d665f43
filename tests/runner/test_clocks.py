"""Finding other load, with a driver that waits as a shared GPU does."""

from types import SimpleNamespace

import pytest

from tiletune.runner import clocks, driver


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(now=100.0, wait_s=0.0, switches=0, preempted=False)

    def call(function, *arguments):
        if function == "cuStreamSynchronize":
            state.now += 10e-6 + state.wait_s
            state.switches += state.preempted
        return 0

    def now():
        return state.now

    for module in (clocks, driver):
        monkeypatch.setattr(module, "call", call)
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=now, monotonic=now))
    monkeypatch.setattr(clocks, "_context_switches", lambda: state.switches)
    reader = clocks.Clocks("no such bus")

    def marked(wait_s=0.0, after_s=0.01):
        state.wait_s, state.now = wait_s, state.now + after_s
        return reader.read()[1] == clocks.OTHER_LOAD

    state.marked = marked
    return state


def test_one_delay_marks_one_measurement_and_two_mark_those_that_follow(gpu):
    assert [gpu.marked(), gpu.marked(2e-3), gpu.marked()] == [False, True, False]
    assert [gpu.marked(2e-3), gpu.marked(), gpu.marked(after_s=1)] == [True, True, False]


def test_losing_the_core_is_not_other_load(gpu):
    gpu.preempted = True
    assert not gpu.marked(5e-3)
