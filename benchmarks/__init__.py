"""The rigs that measure muster for its own docs. They are not installed with it."""
