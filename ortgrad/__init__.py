"""Differentiate and train exported ONNX models."""
