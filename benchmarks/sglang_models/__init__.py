"""Models that SGLang loads in place of its own."""
