"""Runs the kernels of a bundle on PyTorch tensors."""

from importlib.util import find_spec

from tiletune.errors import TiletuneError

if find_spec("torch") is None:
    raise TiletuneError(
        "this needs PyTorch; run `pip install torch`, or use table.prepare for other GPU arrays"
    )
