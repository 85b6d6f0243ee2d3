"""Forming a Ray cluster from the same command on every node. Node 0 leads, and the others follow. Imports no Ray."""
