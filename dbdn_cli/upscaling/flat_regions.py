"""Skips the network where its output is known: in flat regions, and wherever rows repeat.

An output row equals the previous one if their receptive fields are equal. So a run of equal rows
shrinks to one receptive field before the network, and grows back after it. Columns do the same.
A tile is first divided into rectangles, so that the runs need not span all of it.
"""

from typing import NamedTuple

import numpy as np

from dbdn_cli.engines.engine import Engine
from dbdn_cli.images.morphology import Mask, erode_mask
from dbdn_cli.images.pixels import Pixels

# The fixed cost of one call of the engine, in pixels.
_CALL_COST = 1000
_MIN_REGION_SIZE = 24
# Below this fraction of repeated pixels, the overlap of smaller regions costs more than they save.
_MIN_REPEATED_FRACTION = 0.15


class _Run(NamedTuple):
    """A region's extent along one axis."""

    start: int
    stop: int
    # The indices in the tile that the network takes.
    input_indices: Pixels
    # For each index from `start` to `stop`, the index of its result in the network's output.
    output_indices: Pixels


def _find_equal_pixels(first: Pixels, second: Pixels) -> Mask:
    is_equal: Mask = first == second
    return np.logical_and.reduce([*np.moveaxis(is_equal, 2, 0)])  # faster than `all` on axis 2


def _may_have_repeats(tile: Pixels, radius: int) -> bool:
    """Compare a sparse grid of pixels, which is cheap enough for every tile of a photo."""
    grid = tile[:: radius + 1, :: radius + 1]
    pairs = ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]))
    min_count = _MIN_REPEATED_FRACTION * grid[..., 0].size
    return any(_find_equal_pixels(*pair).sum() > min_count for pair in pairs)


def _compress_axis(is_repeated: Mask, start: int, stop: int, radius: int) -> _Run:
    """`is_repeated` covers the tile's axis. The network also takes `radius` of context."""
    input_start = max(start - radius, 0)
    is_needed = ~is_repeated[input_start : stop + radius]
    is_needed[: radius + 1] = is_needed[len(is_needed) - radius :] = True
    output_indices = is_needed.cumsum()[start - input_start : stop - input_start] - 1
    return _Run(start, stop, is_needed.nonzero()[0] + input_start, output_indices)


def _plan_regions(
    repeats: tuple[Mask, Mask], radius: int, top: int, bottom: int, left: int, right: int
) -> tuple[int, list[tuple[_Run, _Run]]]:
    """Return the cheapest division of a rectangle by recursive halving, and its cost in pixels."""
    repeats_above, repeats_left = repeats
    rows = _compress_axis(repeats_above[:, left:right].all(1), top, bottom, radius)
    columns = _compress_axis(repeats_left[top:bottom].all(0), left, right, radius)
    cost = len(rows.input_indices) * len(columns.input_indices) + _CALL_COST
    height, width = bottom - top, right - left
    repeated_count = max(np.count_nonzero(mask[top:bottom, left:right]) for mask in repeats)
    if (
        max(height, width) < 2 * max(_MIN_REGION_SIZE, radius)
        or repeated_count < _MIN_REPEATED_FRACTION * height * width
        or cost < 2 * ((2 * radius + 1) ** 2 + _CALL_COST)
    ):
        return cost, [(rows, columns)]
    if height > width:
        middle = top + height // 2
        halves = ((top, middle, left, right), (middle, bottom, left, right))
    else:
        middle = left + width // 2
        halves = ((top, bottom, left, middle), (top, bottom, middle, right))
    (first_cost, first), (second_cost, second) = (
        _plan_regions(repeats, radius, *half) for half in halves
    )
    if first_cost + second_cost < cost:
        return first_cost + second_cost, first + second
    return cost, [(rows, columns)]


def skip_flat_regions(engine: Engine, scale: int, radius: int, tiles: Pixels) -> Pixels:
    """Return `engine(tiles)` for one tile. `engine` has stride 1 and receptive radius `radius`."""
    (tile,) = tiles
    height, width, channels = tile.shape
    if not _may_have_repeats(tile, radius):
        return engine(tiles)
    equals_above, equals_left = np.zeros((2, height, width), bool)
    equals_above[1:] = _find_equal_pixels(tile[1:], tile[:-1])
    equals_left[:, 1:] = _find_equal_pixels(tile[:, 1:], tile[:, :-1])
    repeats = erode_mask(equals_above, radius), erode_mask(equals_left, radius)
    cost, regions = _plan_regions(repeats, radius, 0, height, 0, width)
    if cost >= height * width:
        return engine(tiles)
    result = np.empty((height, scale, width, scale * channels), tile.dtype)
    for rows, columns in regions:
        output = engine(tile[None, rows.input_indices].take(columns.input_indices, 2))
        output = output.reshape(len(rows.input_indices), scale, -1, scale * channels)
        output = output.take(columns.output_indices, 2).take(rows.output_indices, 0)
        result[rows.start : rows.stop, :, columns.start : columns.stop] = output
    return result.reshape(1, height * scale, width * scale, channels)
