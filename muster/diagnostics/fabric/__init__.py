"""Tests of the links between nodes and of collectives over them."""
