"""Running any program on the plan, as `muster run` does."""
