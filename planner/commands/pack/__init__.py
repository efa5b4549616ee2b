"""`pack`: buffers at offsets."""
