"""What the router sends work to: our own ranks, or another engine."""
