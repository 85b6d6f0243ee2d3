"""Readings of one machine. Any of them may crash or hang, so `examine` runs them in child processes."""
