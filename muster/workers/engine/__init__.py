"""From a step to work on the device: the loops, the runner and its graphs."""
