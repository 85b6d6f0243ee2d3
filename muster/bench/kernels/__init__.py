"""`muster bench kernels`."""
