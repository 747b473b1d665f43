"""The kernels that fill operands, compute references, compare results and flush the L2."""
