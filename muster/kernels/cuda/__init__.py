"""Compiling and launching CUDA C++ at run time, and the headers that all our CUDA kernels share."""
