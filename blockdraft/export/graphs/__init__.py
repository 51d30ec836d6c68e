"""The network as ONNX graphs, defined once for every family and precision."""
