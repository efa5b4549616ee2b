"""`train`, `serve` and `check` for a model that is traced."""
