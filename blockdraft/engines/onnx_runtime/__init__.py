"""ONNX Runtime: the plain reference and fallback on the CPU, and its CUDA provider."""
