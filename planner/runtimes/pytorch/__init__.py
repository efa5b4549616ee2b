"""Eager PyTorch: its kernels' workspaces and its caching allocator."""
