"""Routes the calls of 4-bit layers, which are taken at every size or at none."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from tiletune.integrations.vllm.repacked_site import RepackedSite
from tiletune.integrations.vllm.router import Route, Router
from tiletune.integrations.vllm.site import Operands, Site


class RepackedRouter(Router):
    """Equal layers with `RepackedSite`s.

    Attributes:
        declined: Why they stay with vLLM, although there is a bundle.
    """

    def __init__(self, sites: Sequence[Site], sizes: Sequence[int], device: torch.device) -> None:
        super().__init__(sites, sizes, device)
        self.declined: str | None = None
        self._is_taken = False
        self._pieces: dict[int, list[int]] = {}

    @cached_property
    def untuned_sizes(self) -> list[int]:
        """Those of `sizes` for which the bundle has no kernel."""
        return [m for m in self.sizes if self.plan(m) is None]

    def has_kernel(self, m: int) -> bool:
        """With one of `sizes` missing, the other kernels are of no use."""
        return not self.untuned_sizes

    def take(self) -> None:
        """Gives the layers to the bundle for good."""
        for site in self.sites:
            assert isinstance(site, RepackedSite)
            site.repack()
        self._is_taken = True

    def route(self, m: int) -> Route:
        return Route.ALL if self._is_taken else Route.NONE

    def run_tuned(self, site: Site, operands: Operands) -> Tensor:
        m = operands[0].shape[0]
        if (pieces := self._pieces.get(m)) is None:
            pieces = self._pieces[m] = self._divide(m)
        if len(pieces) < 2:
            return super().run_tuned(site, operands)
        assert isinstance(site, RepackedSite)
        by_row, rest = operands[: site.row_operands], operands[site.row_operands :]
        parts = zip(*(each.split(pieces) for each in by_row), strict=True)
        return torch.cat([self.run_tuned(site, (*part, *rest)) for part in parts])

    def _divide(self, m: int) -> list[int]:
        """Sizes with a kernel that add up to m. An image encoder may exceed the largest step."""
        pieces = []
        while m:
            pieces.append(m if self.plan(m) else max(size for size in self.sizes if size <= m))
            m -= pieces[-1]
        return pieces
