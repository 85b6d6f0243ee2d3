"""A rank's KV cache."""
