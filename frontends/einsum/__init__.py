"""Einsum programs as graphs."""
