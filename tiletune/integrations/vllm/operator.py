"""The operator that stands for a dense product in a compiled graph.

vLLM traces one graph for all sizes, so the choice of kernel must be made inside an operator. The
graph holds only the key of a group of layers. Whoever loads it from the disk therefore runs the
bundle and the timings of their own process.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tiletune.errors import TiletuneError
from tiletune.integrations.vllm.router import Router

ROUTERS: WeakValueDictionary[str, Router] = WeakValueDictionary()

_LIBRARY = torch.library.Library("tiletune_vllm", "DEF")


def _product(key: str, n: int, dtype: torch.dtype, x: Tensor, *rest: Tensor | None) -> Tensor:
    if (router := ROUTERS.get(key)) is None:
        raise TiletuneError(
            f"a compiled graph calls the layers {key!r}, which this engine lacks; delete "
            f"vLLM's torch_compile_cache, and run one engine in each process"
        )
    site, operands = router.sites[0], (x, *rest)
    taken = router.takes(x.shape[0])
    return (router.run_tuned(site, operands) if taken else site.stock(operands)).contiguous()


def _product_like(key: str, n: int, dtype: torch.dtype, x: Tensor, *rest: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], n), dtype=dtype)


# vLLM's kernels read weights and scales in the layouts that they were given when traced.
_LIBRARY.define(
    "product(str key, int n, ScalarType dtype, Tensor x, Tensor weight, Tensor? scale_x, "
    "Tensor? scale_weight, Tensor? bias) -> Tensor",
    tags=[torch.Tag.needs_exact_strides],
)
_LIBRARY.impl("product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("tiletune_vllm::product", _product_like, lib=_LIBRARY)
