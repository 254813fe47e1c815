"""The DBDN architecture: its network, weights format and ONNX export."""
