"""Faults and changes under load: `python -m benchmarks.faults`."""
