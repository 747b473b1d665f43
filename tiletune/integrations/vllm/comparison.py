"""Compares a bundle with vLLM's own kernels on a model's real weights: results, then times."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor

from tiletune.integrations.vllm.router import Router
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.integrations.vllm.sizes import nearest
from tiletune.integrations.vllm.timing import Timer, Timing
from tiletune.integrations.vllm.timing_cache import TimingCache

_CHECKED_TOKENS = 16
_TIMED_LAYERS, _GRAPH_US = 8, 120  # a graph gets layers until it lasts about so long
_TRIAL_BYTES = 1 << 30  # fewer layers are timed if their copies would take more
# Relative errors in the norm. A misread layout or scale gives about 1; two independent roundings
# of a whole expert layer's activations to fp8 give about 0.08.
_TOLERANCE, _QUANTIZED_TOLERANCE = 0.02, 0.15


class Comparison:
    """Runs layers outside the model.

    Args:
        step_context: Gives vLLM's kernels the state that they expect during a step.
    """

    def __init__(
        self, device: torch.device, step_context: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._device, self._step_context = device, step_context
        self._generator = torch.Generator(device).manual_seed(0)  # vLLM's seeds stay untouched

    def check(self, router: Router) -> None:
        """Checks every layer that may be redirected, at one size.

        Raises:
            Unsupported: The results of one of them differ.
        """
        served = [m for m in router.sizes if router.has_kernel(m)]
        if served or (router.note_call and router.sites[0].is_traced):
            m = nearest(served or router.sizes, _CHECKED_TOKENS)
            with self._step_context():
                for site in router.sites:
                    with site.trial() if served else nullcontext():
                        self._check(router, site, site.sample(m, self._generator), bool(served))

    def timings(self, router: Router, cache: TimingCache) -> dict[int, Timing]:
        """Times each size that has a kernel and is not in the cache.

        Raises:
            Unsupported: The results differ at one of them.
        """
        timings = cache.read(router.key)
        if missing := [m for m in router.sizes if m not in timings and router.has_kernel(m)]:
            fitting = _TRIAL_BYTES // max(router.sites[0].trial_bytes, 1)
            sites = router.sites[: max(min(fitting, _TIMED_LAYERS), 1)]
            with self._step_context(), ExitStack() as trials:
                for site in sites:
                    trials.enter_context(site.trial())
                layers = 1
                for m in reversed(missing):
                    timings[m] = self._time(router, sites[:layers], m)
                    layers = math.ceil(_GRAPH_US / timings[m].stock_us)
            cache.write(router.key, timings)
        return timings

    @cached_property
    def _timer(self) -> Timer:
        return Timer(self._device)

    def _time(self, router: Router, sites: list[Site], m: int) -> Timing:
        calls = [(site, site.sample(m, self._generator)) for site in sites]
        self._check(router, *calls[0], has_kernel=True)
        return self._timer.compare(
            [partial(router.run_tuned, site, operands) for site, operands in calls],
            [partial(site.stock, operands) for site, operands in calls],
        )

    def _check(self, router: Router, site: Site, operands: Operands, has_kernel: bool) -> None:
        expected = site.stock(operands).clone()  # it may lie in a workspace
        first = router.sites[0]
        runs_through_first = site.is_traced and site is not first
        if runs_through_first and not _is_near(first.stock(operands), expected, _TOLERANCE):
            raise Unsupported("vLLM's kernel reads more of the layer than its weights and scales")
        if not has_kernel:
            return
        assert router.dispatcher is not None
        launches = router.dispatcher.counts["tiletune"]
        found = router.run_tuned(site, operands)
        if router.dispatcher.counts["tiletune"] == launches:
            raise Unsupported("the bundle's kernel does not accept the alignment of its weights")
        if not _is_near(found, expected, _QUANTIZED_TOLERANCE if site.quantizes else _TOLERANCE):
            raise Unsupported(
                f"the bundle's result for {site.name} differs from vLLM's at m = {len(found)}"
            )


def _is_near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """False if either has a NaN."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return bool(norm(found - expected) <= tolerance * norm(expected))
