"""What any of our processes needs of its machine: children, processes, the network, signals and paths."""
