"""Passing requests on to another HTTP server, and its replies back."""
