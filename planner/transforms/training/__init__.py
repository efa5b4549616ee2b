"""From a forward pass to one rank's training step."""
