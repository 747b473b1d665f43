"""The vendor's routines that our kernels are timed beside."""
