"""Produces LR images from HR images."""
