"""Making, editing and checking ONNX graphs."""
