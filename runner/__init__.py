"""Running kernels on the GPU: operands, verification, timing, baselines and workers."""
