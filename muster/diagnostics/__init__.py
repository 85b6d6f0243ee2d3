"""`muster check-env` and the preflight: what the nodes have, what is wrong with it, and how to mend it."""
