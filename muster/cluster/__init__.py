"""Ray as the control plane: joining or starting it, taking inventory, reserving GPUs and running actors."""
