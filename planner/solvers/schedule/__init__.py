"""Scheduling: the topological order with the lowest peak. It works on integers only."""
