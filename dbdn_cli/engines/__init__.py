"""Runs a network on tiles: with ONNX Runtime or torch."""
