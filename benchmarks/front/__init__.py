"""A front's costs: `python -m benchmarks.front`."""
