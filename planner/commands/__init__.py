"""Training, serving and phases, composed from the transforms."""
