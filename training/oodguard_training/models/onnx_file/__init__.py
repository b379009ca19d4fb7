"""A user's ONNX classifier, in the forms that converters and quantisers write."""
