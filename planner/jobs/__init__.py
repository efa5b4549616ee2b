"""A job, the memory that it may use, and the verdict on whether it fits."""
