"""Operators: a class for each, in a file for each family."""
