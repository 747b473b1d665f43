"""The order and the arithmetic of a comparison, on a simulated GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from tiletune.integrations.vllm import timing  # noqa: E402


class Gpu:
    """Stands for `torch.cuda`, and for the host's clock."""

    def __init__(self):
        self.gpu_us = self.host_us = 0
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
            self.gpu_us += sum(graph.calls) * (100 if len(self.replayed) == 3 else 1)  # a hiccup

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


def test_the_sides_alternate_and_each_gets_its_median(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=gpu, zeros=torch.zeros, int32=int))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host_us / 1e6))
    found = timing.Timer("cpu").compare([gpu.call(40, 15)] * 3, [gpu.call(50, 12)] * 3)
    assert found == pytest.approx((40, 50, 15, 12))
    assert gpu.replayed == [40, 50] * timing.ROUNDS
