"""The interface between the tiler and a network."""

from collections.abc import Callable
from typing import Literal

from dbdn_cli.images.pixels import Pixels

type Precision = Literal["int8", "float16", "float32"]
# Upscales uint8 or uint16 tiles (N, H, W, C) to the same dtype. N is 1 on the CPU.
# Is thread-safe, and raises MemoryError if the tiles are too large.
type Engine = Callable[[Pixels], Pixels]
