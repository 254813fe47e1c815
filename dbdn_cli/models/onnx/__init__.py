"""Runs image-to-image ONNX graphs of any architecture, without torch."""
