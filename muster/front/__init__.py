"""The HTTP front: text in, token ids to the engine, text out."""
