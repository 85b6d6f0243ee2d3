"""Every message and stored format, and the sockets that carry them. None of it needs torch or Ray."""
