"""What layers are made of. A block owns its nodes, its cache, and how it may be split."""
