"""4-bit weights on PyTorch tensors: packing them, widening them, and their products."""
