"""`train`: one step on each device."""
