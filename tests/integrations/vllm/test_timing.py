"""The order and the arithmetic of a comparison, on a simulated GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from tiletune.integrations.vllm import timing  # noqa: E402


class Gpu:
    """Stands for `torch.cuda`, and for the host's clock. One replay may be far too slow."""

    def __init__(self, hiccup_at):
        self.gpu_us = self.host_us = 0
        self.hiccup_at = hiccup_at
        self.captured, self.replayed = None, []

    def call(self, gpu_us, host_us):
        def launch():
            self.host_us += host_us
            if self.captured is not None:
                self.captured.append(gpu_us)

        return launch

    def CUDAGraph(self):
        def replay():
            self.replayed.append(graph.calls[0])
            self.gpu_us += sum(graph.calls) * (100 if len(self.replayed) == self.hiccup_at else 1)

        graph = SimpleNamespace(calls=[], replay=replay)
        graph.capture_begin = lambda pool, **options: setattr(self, "captured", graph.calls)
        graph.capture_end = lambda: setattr(self, "captured", None)
        return graph

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at) / 1e3)
        event.record = lambda: setattr(event, "at", self.gpu_us)
        return event

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=8)

    Stream = stream = nullcontext
    current_stream = default_stream = str
    synchronize = graph_pool_handle = bool


@pytest.mark.parametrize(
    ("tuned_us", "hiccup_at", "rounds"),
    [(40, 1, 3), (60, 2, 3), (49, None, 7), (40, 3, 7), (60, 6, 7)],
    ids=["wins", "loses", "close", "disturbed win", "disturbed loss"],
)
def test_the_sides_alternate_until_the_outcome_is_clear(monkeypatch, tuned_us, hiccup_at, rounds):
    gpu = Gpu(hiccup_at)
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=gpu, zeros=torch.zeros, int32=int))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host_us / 1e6))
    found = timing.Timer("cpu").compare([gpu.call(tuned_us, 15)] * 3, [gpu.call(50, 12)] * 3)
    assert found == pytest.approx((tuned_us, 50, 15, 12))
    assert gpu.replayed == [tuned_us, 50] * rounds
