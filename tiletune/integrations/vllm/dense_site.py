"""What the call sites of dense products share."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tiletune.integrations.vllm.operator import ROUTERS
from tiletune.integrations.vllm.router import Router
from tiletune.integrations.vllm.site import Operands, Site


class DenseSite(Site):
    """Its operands are x [m,k], the weight, their two scales and the bias, as vLLM lays them out.

    Attributes:
        dtype: Of the output.
    """

    is_traced = True
    dtype: torch.dtype

    def install(self, router: Router) -> None:
        ROUTERS[router.key] = router
        self._key, self._n, self._has_bias = router.key, self.problem.n, self.problem.bias
        super().install(router)

    def intercepts(self, m: int, bias: Tensor | None) -> bool:
        """Whether to call `compute`. If not, the caller runs vLLM's method, at no further cost."""
        if (bias is not None) != self._has_bias:
            return False
        return bool(is_dynamo_compiling() or self.router.takes(m))

    def compute(self, operands: Operands) -> Tensor:
        if is_dynamo_compiling():
            return torch.ops.tiletune_vllm.product(self._key, self._n, self.dtype, *operands)
        return self.router.run_tuned(self, operands)
