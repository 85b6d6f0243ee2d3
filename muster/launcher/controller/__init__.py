"""Keeps a deployment as its spec says: it places replicas, has agents run them, and tells fronts where they are."""
