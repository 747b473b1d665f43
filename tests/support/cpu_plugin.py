"""Runs the vLLM plug-in on a CPU: a `cpu_layers` bundle, and times that a test chooses."""

import torch
from cpu_layers import layer_table

from tiletune.integrations.vllm import comparison, startup
from tiletune.integrations.vllm.timing import Timing

FASTER = Timing(tuned_us=50, stock_us=60, tuned_host_us=15, stock_host_us=12)
SLOWER = Timing(tuned_us=60, stock_us=50, tuned_host_us=15, stock_host_us=12)
FASTER_IN_GRAPHS = Timing(tuned_us=5, stock_us=6, tuned_host_us=15, stock_host_us=12)


def use_cpu_bundle(monkeypatch, problems=None, timing=lambda problem: FASTER, digest="a"):
    """Returns the bundle's library. Its `timed` lists the problems that were timed.

    Args:
        problems: As for `cpu_table`.
        timing: Gives the `Timing` of a problem.
    """
    dispatcher = layer_table(monkeypatch, problems)._dispatcher
    library = dispatcher.library
    library.timed = []

    class Timer:
        def __init__(self, device):
            pass

        def compare(self, tuned, stock):
            for call in (*stock, *tuned):
                call()
            library.timed.append(library.launched[-1])
            return timing(library.launched[-1])

    monkeypatch.setattr(comparison, "Timer", Timer)
    monkeypatch.setattr(startup, "open_bundle", lambda folder: (dispatcher, digest))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return library
