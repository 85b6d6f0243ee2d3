"""`muster bench compare`."""
