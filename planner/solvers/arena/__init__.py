"""Offsets of buffers in one arena. Sees integers only."""
