"""Finds the call sites of a vLLM model. Each kind of layer has a module here."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from tiletune.integrations.vllm.layers.experts import ExpertsSite
from tiletune.integrations.vllm.layers.fp8_linear import fp8_site
from tiletune.integrations.vllm.layers.linear import linear_site
from tiletune.integrations.vllm.layers.packed_experts import packed_experts_site
from tiletune.integrations.vllm.layers.packed_linear import packed_site
from tiletune.integrations.vllm.repacked_site import RepackedSite
from tiletune.integrations.vllm.site import Site, Unsupported

# Each returns None for a layer of another kind, and raises `Unsupported` for a variant of its own.
DENSE_KINDS = (linear_site, fp8_site, packed_site)


def find_sites(model: nn.Module, config: Any) -> tuple[list[Site], dict[str, str]]:
    """Returns the sites, and the reason for each layer with a product that has none."""
    has_head = any(isinstance(layer, ParallelLMHead) for layer in model.modules())
    head_type = ParallelLMHead if has_head else VocabParallelEmbedding  # which is then tied
    sites: list[Site] = []
    left = {}
    for name, layer in model.named_modules():
        try:
            if isinstance(layer, RoutedExperts):
                site = packed_experts_site(name, layer) or ExpertsSite(name, layer)
            elif isinstance(layer, LinearBase):
                _require_unfused(config.compilation_config)
                site = _dense_site(name, layer, config.model_config.dtype)
            elif isinstance(layer, head_type):
                if config.model_config.head_dtype != config.model_config.dtype:
                    raise Unsupported("head_dtype is not the model's type")
                site = _dense_site(name, layer, config.model_config.dtype)
                site.is_head = True
            else:
                continue
            if isinstance(site, RepackedSite):
                _require_repackable(site, config)
            sites.append(site)
        except Unsupported as reason:
            left[name] = str(reason)
    return sites, left


def _dense_site(name: str, layer: nn.Module, dtype: torch.dtype) -> Site:
    for kind in DENSE_KINDS:
        if site := kind(name, layer, dtype):
            return site
    method = getattr(layer, "scheme", None) or layer.quant_method
    raise Unsupported(f"the plug-in does not serve {type(method).__name__}")


def _require_repackable(site: Site, config: Any) -> None:
    """Nothing may write to the weights in vLLM's layout once they are in ours."""
    if site.is_head:
        raise Unsupported("it is a 4-bit lm_head")
    modes = {
        "sleep mode": config.model_config.enable_sleep_mode,
        "weight transfer": config.weight_transfer_config,
        "expert load balancing": config.parallel_config.enable_eplb,
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
    }
    if mode := next((mode for mode, is_on in modes.items() if is_on), None):
        raise Unsupported(f"{mode} needs its 4-bit weights in vLLM's layout")


def _require_unfused(compilation: Any) -> None:
    """The compiler may put another kernel in a product's place, which we were not timed against."""
    # vLLM 0.26 has this pass, and 0.36 does not.
    if compilation.mode and getattr(compilation.pass_config, "fuse_gemm_comms", False):
        raise Unsupported("the compiler fuses its product with communication (fuse_gemm_comms)")
    if compilation.mode and compilation.compile_sizes:
        raise Unsupported("the compiler tunes kernels of its own for it (compile_sizes)")
