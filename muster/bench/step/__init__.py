"""`muster bench step`."""
