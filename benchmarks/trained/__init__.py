"""Accuracy on trained weights of a sparse model."""
