"""Writes an ONNX model whose regions run in pieces. It needs onnx-ir, so import it late."""
