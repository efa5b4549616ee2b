"""`check`: the graph beside closed forms."""
