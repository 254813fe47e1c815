"""Image quality metrics, as the super-resolution literature computes them."""
