"""Tells which gated activation a module of Transformers' experts computes."""

from typing import Any

import torch

from tiletune.serving.pytorch.moe_fallback import activate
from tiletune.space.tensors import ACTIVATIONS

_TOLERANCE = 2e-5  # the two GELUs differ by 20 times as much


def find_activation(experts: Any, columns: int, device: torch.device | str) -> str | None:
    """Returns the activation by its name in `Problem.moe`, or None if the kernels lack it.

    The module's gate is tried on small and large numbers, since a name would not show a clamp.

    Args:
        columns: Those of the gate and the up projection together.
    """
    numbers = torch.arange(3 * columns, dtype=torch.float32, device=device)
    both = numbers.sin().view(3, columns) * numbers.new_tensor([[3], [30], [1000]])
    try:
        if hasattr(experts, "is_transposed"):
            gated = experts._apply_gate(both.clone())
        else:  # as in Llama 4
            gate, up = both.clone().chunk(2, -1)
            gated = experts.act_fn(gate) * up
        for name in ACTIVATIONS:
            if torch.allclose(gated, activate(both, name), _TOLERANCE, _TOLERANCE):
                return name
    except Exception:  # the module's code may raise anything
        return None
    return None
