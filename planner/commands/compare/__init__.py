"""`compare`: orders of nodes, and of contractions."""
