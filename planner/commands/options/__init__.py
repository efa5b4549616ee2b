"""Each option is declared once, as a field. Checks, flags and phase files read that."""
