"""Rewrites of a graph: gradients, optimizer steps, recomputation and sharding."""
