"""What named keys cost a front, and how they share a replica: `python -m benchmarks.keys`."""
