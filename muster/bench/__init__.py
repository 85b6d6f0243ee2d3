"""The benchmarks of `muster bench`, one module each."""
