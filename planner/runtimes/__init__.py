"""A folder for each runtime, with its kernels' rules, its allocator and its process."""
