"""Reads .tflite files into graphs, and writes changed ones."""
