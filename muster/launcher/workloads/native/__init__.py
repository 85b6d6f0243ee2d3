"""muster's own ranks."""
