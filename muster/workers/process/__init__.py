"""A rank as a process: its start, its heartbeats and the controller's directives."""
