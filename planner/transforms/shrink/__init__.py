"""Finds where a graph can run in pieces, and which pieces are worth their cost."""
