"""Loads PyTorch weights of other architectures, through the extra `spandrel`."""
