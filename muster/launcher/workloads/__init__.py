"""What a replica runs: which processes a placement needs, and how to tell that they serve or have failed."""
