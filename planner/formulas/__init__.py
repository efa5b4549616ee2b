"""Closed forms on plain numbers. Shares no code with the graphs that it checks."""
