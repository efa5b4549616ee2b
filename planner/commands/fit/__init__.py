"""`fit`: how to lay a job out so that it fits."""
