"""Symbolic sizes: their arithmetic, their ranges and proofs about them."""
