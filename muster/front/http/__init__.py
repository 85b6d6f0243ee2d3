"""HTTP itself: listening, connections, the key, bodies and streams."""
