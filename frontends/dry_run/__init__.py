"""Runs a user's script on a mock GPU, and turns its allocations into a graph."""
