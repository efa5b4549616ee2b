"""One class an operator, in files by family."""
