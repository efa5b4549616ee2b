"""Real allocators, replayed. They take requests in plain integers, and know nothing of tensors."""
