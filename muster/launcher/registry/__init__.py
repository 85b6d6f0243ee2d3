"""Finding a deployment by its name from another process, and talking to it."""
