"""Runtimes that plan all their memory ahead, and have no allocator."""
