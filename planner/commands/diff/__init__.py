"""`diff`, and the saved plans that it compares with."""
