"""The KV cache: its size, its owner on the lead, and each rank's copies to and from the host tier."""
