"""Whole expert layers, in 16 bits or fp8, from the router's choice to the weighted sum."""

from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.compiler import is_dynamo_compiling
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from tiletune.errors import TiletuneError
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import operators
from tiletune.serving.pytorch.moe_call import MoeCall

# These read the weights as the checkpoint has them. The others swap, interleave or repack them.
_PLAIN_KERNELS = (
    *("TritonExperts", "DeepGemmExperts", "CutlassExpertsFp8"),
    *("TritonOrDeepGemmExperts", "TritonOrCutlassExperts"),
)
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "swiglu_oai"}
_SWIGLU_OAI = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


class ExpertsSite(Site):
    """Redirects `forward_modular`, which vLLM calls inside an operator of its own.

    Its operands are the hidden states, the routing weights and the global ids of the experts.
    """

    def __init__(self, name: str, layer: nn.Module) -> None:
        kernel = _plain_kernel(layer)
        super().__init__(name, layer, "forward_modular")
        self._bind(layer, kernel, layer.w13_weight.device)

    def _bind(self, layer: nn.Module, kernel: str, device: torch.device) -> None:
        self._layer, self._device, self._activation = layer, device, _activation(layer)
        self._local_ids = None
        if layer.expert_map is not None:  # one more entry, so that an id of -1 stays -1
            self._local_ids = nn.functional.pad(layer.expert_map, (0, 1), value=-1)
        self.stock_kernel = f"{kernel} of {layer.global_num_experts} experts"
        self._infer_problem()

    def _infer_problem(self) -> None:
        call = self._call(self.sample(1, torch.Generator(self._device)))
        try:
            call.check()
        except TiletuneError as error:
            raise Unsupported(f"no kernel reads its weights ({error})") from None
        if (problem := next(call.problems(), None)) is None:
            raise Unsupported("its weights have a type or a layout that no kernel reads")
        self.problem, self.quantizes = problem, problem.scales is not None

    def redirected(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        fits = topk_ids.shape[1] == self.problem.top_k and x.dtype == self._layer.params_dtype
        if not is_dynamo_compiling() and fits and self.router.takes(x.shape[0]):
            # Without all-to-all, vLLM runs the shared experts itself, before or after this call.
            return self.router.run_tuned(self, (x, topk_weights, topk_ids))
        return self.original(x, topk_weights, topk_ids, shared_experts, shared_experts_input)

    def sample(self, tokens: int, generator: Generator) -> Operands:
        """An expert's popularity falls as 1/sqrt(rank), as in tuning."""
        layer, device = self._layer, self._device
        x = torch.empty(tokens, layer.hidden_size, dtype=layer.params_dtype, device=device)
        ranks = 1 + torch.randperm(layer.global_num_experts, generator=generator, device=device)
        ids = ranks.rsqrt().expand(tokens, -1).multinomial(layer.top_k, generator=generator)
        if self._local_ids is not None and not (self._local_ids[ids] >= 0).any():
            ids[0, 0] = self._local_ids.argmax()  # or else both sides would compute nothing
        weights = torch.rand(ids.shape, generator=generator, device=device).softmax(1)
        return x.normal_(generator=generator), weights, ids.int()

    def stock(self, operands: Operands) -> Tensor:
        return self.original(*operands)

    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        return operators.call_moe(dispatcher, self._call(operands))

    def _call(self, operands: Operands) -> MoeCall:
        x, weights, ids = operands
        return MoeCall(
            x=x,
            topk_ids=ids if self._local_ids is None else self._local_ids[ids],
            topk_weights=weights,
            activation=self._activation,
            use_fast_accum=False,
            **self._weights(),
        )

    def _weights(self) -> dict[str, Any]:
        """As `MoeCall` takes them. They are looked up every time, since reloading replaces them."""
        layer, held = self._layer, self._layer.quant_method.moe_quant_config
        return {
            "w13": layer.w13_weight,
            "w2": layer.w2_weight,
            "w13_scale": held.w1_scale,
            "w2_scale": held.w2_scale,
            "w13_bias": held.w1_bias,
            "w2_bias": held.w2_bias,
        }


def _plain_kernel(layer: nn.Module) -> str:
    """The name of vLLM's kernel, if all that it does is what the bundle's would."""
    method = layer.quant_method
    if method.is_monolithic or method.moe_kernel is None:
        raise Unsupported(f"{type(method).__name__} routes and multiplies in a way of its own")
    kernel = type(method.moe_kernel.fused_experts).__name__
    held = method.moe_quant_config
    is_fp8 = held.use_fp8_w8a8 and layer.w13_weight.dtype == torch.float8_e4m3fn
    if not is_fp8 and (held.quant_dtype or held.w1_scale is not None):
        raise Unsupported(f"the plug-in does not serve {type(method).__name__} with {kernel}")
    if kernel not in _PLAIN_KERNELS:
        raise Unsupported(f"{kernel} rearranges its weights; --moe-backend triton does not")
    require_plain_layer(layer)
    return kernel


def require_plain_layer(layer: nn.Module) -> None:
    """Refuses a layer that does more around its experts than the bundle's would."""
    method, config, dtype = layer.quant_method, layer.moe_config, layer.params_dtype
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels or parallel.dp_size > 1:
        raise Unsupported("its tokens are dispatched among ranks (all-to-all)")
    if type(layer).forward_modular is not RoutedExperts.forward_modular:
        raise Unsupported(f"{type(layer).__name__} has a forward pass of its own")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"its hidden states are {dtype}, and not bf16 or f16")
    if layer.apply_router_weight_on_input:
        raise Unsupported("its routing weights scale the experts' input")
    fuses_more = method.mk_can_overlap_shared_experts or method.moe_kernel.output_is_reduced()
    if fuses_more or getattr(config, "use_deferred_moe_finalize", False):
        raise Unsupported("vLLM fuses it with the shared experts or with the sum over ranks")


def _activation(layer: nn.Module) -> str:
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise Unsupported(f"no kernel has the activation {name}")
    for setting, usual in _SWIGLU_OAI.items():
        value = getattr(layer, setting)
        if value is not None and (name != "swigluoai" or value != usual):
            raise Unsupported(f"no kernel has the activation {name} with {setting} {value}")
    return _ACTIVATIONS[name]
