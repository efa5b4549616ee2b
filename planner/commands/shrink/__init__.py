"""`shrink`: a model that computes the same in less memory."""
