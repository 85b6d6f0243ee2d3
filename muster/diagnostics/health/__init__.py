"""The health of GPUs and links over time: what each signal means, the watch for them, and `muster health`."""
