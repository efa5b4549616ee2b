"""Orders of operators. Sees integers only."""
