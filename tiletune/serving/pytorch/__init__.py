"""A bundle's kernels on PyTorch's tensors. Nothing outside this package imports PyTorch."""

from importlib.util import find_spec

from tiletune.errors import TiletuneError

if find_spec("torch") is None:
    raise TiletuneError("this needs PyTorch; run `pip install 'tiletune[torch]'`")
