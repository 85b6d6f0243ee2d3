"""`muster bench serve`."""
