"""Results for people and files. Reads results and computes no byte count."""
