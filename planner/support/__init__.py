"""Errors, files, units and progress. Nothing here knows of graphs."""
