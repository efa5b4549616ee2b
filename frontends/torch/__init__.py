"""PyTorch models, run on tensors without storage. Only what needs torch imports it."""
