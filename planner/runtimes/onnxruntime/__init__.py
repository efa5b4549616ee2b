"""ONNX Runtime 1.32 on an x86-64 CPU."""
