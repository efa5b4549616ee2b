"""Transformer configs as graphs."""
