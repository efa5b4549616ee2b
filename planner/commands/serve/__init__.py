"""`serve`: weights, cache and prefill."""
