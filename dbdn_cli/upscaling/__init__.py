"""Upscales one image: tiling, alpha, sizing and file conversion."""
