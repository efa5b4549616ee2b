"""Kernels and collectives of training and serving, which ONNX has no name for."""
