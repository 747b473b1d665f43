"""CUTLASS 3.x kernels from `CollectiveBuilder`. They can be checked, and have no template."""
