"""The search for a layout of training that fits, at the least cost."""
