"""Places several parameters back to back in memory, so that one kernel reads them as one."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


def pack(parameters: Sequence[Tensor]) -> None:
    """Moves the parameters into one allocation, which is freed with the last of them.

    Each gets a storage object of its own, which covers only its part. As views of a single
    storage they would look like tied weights, which safetensors refuses to save.
    """
    first = parameters[0]
    # Tensors that are made in inference mode cannot be saved for a backward pass.
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        storage, start = torch.cat([each.data for each in parameters]).untyped_storage(), 0
        for parameter in parameters:
            part = storage[start : start + parameter.nbytes]
            empty = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            parameter.data = empty.set_(part, 0, parameter.shape)
            start += parameter.nbytes


def packed_view(parameters: Sequence[Tensor]) -> Tensor | None:
    """Returns their concatenation without a copy, or None if they are not back to back.

    The view does not own its memory: use it at once, while the parameters are alive.
    """
    first, rows = parameters[0], 0
    start = end = first.data_ptr()
    dtype, inner = first.dtype, first.shape[1:]
    for each in parameters:
        shape = each.shape
        if each.data_ptr() != end or not each.is_contiguous():
            return None
        if each.dtype != dtype or shape[1:] != inner:
            return None
        end, rows = end + each.nbytes, rows + shape[0]
    return _view(start, end - start, (rows, *inner), dtype, first.device) if start else None


@lru_cache(maxsize=4096)
def _view(
    address: int, size_bytes: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)
