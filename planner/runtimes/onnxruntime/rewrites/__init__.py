"""What ONNX Runtime's optimiser does to a graph on the CPU, a module for each kind of node."""
