"""The exchanges between a replica's ranks."""
