"""Reading ONNX models into symbolic tensors, and writing them out again."""
