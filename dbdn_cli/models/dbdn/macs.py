"""Counts a DBDN's multiply-adds from the shapes of its weights, without importing torch."""

import math

from dbdn_cli.models.dbdn.weights import Weights


def count_macs_per_pixel(weights: Weights) -> int:
    """Return the multiply-adds of all convolutions per input pixel. Biases are not counted."""
    variant, scale = weights.header.network.variant, weights.header.scale
    # Each kernel is applied once per input pixel of its layer, also in a transposed convolution.
    if variant == "small":
        pixel_counts = {}
    elif variant == "dbdn+":
        pixel_counts = {"tail.2.weight": scale**2}
    elif scale == 4:
        pixel_counts = {"tail.1.weight": 4, "tail.2.weight": 16}
    else:
        pixel_counts = {"tail.1.weight": scale**2}
    return sum(
        math.prod(shape) * pixel_counts.get(name, 1)
        for name, shape in weights.get_shapes("network").items()
        if name.endswith(".weight")
    )
