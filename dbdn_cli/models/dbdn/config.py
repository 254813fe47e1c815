"""The configuration of a DBDN, readable without importing torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

SCALES = (2, 3, 4)
MAX_BLOCKS = 32


class NetworkConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """Defaults are the paper's. The bounds keep a malicious file from describing a huge network."""

    variant: Literal["dbdn", "dbdn+", "small"] = "dbdn"
    features: Annotated[int, Meta(ge=4, le=256)] = 64
    growth: Annotated[int, Meta(ge=4, le=256)] = 64
    blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)] = 16
    layers: Annotated[int, Meta(ge=1, le=16)] = 8
    # False: a block, or a layer, takes only its predecessor. The compressions that follow all
    # blocks, and all layers of a block, remain.
    inter_block_dense: bool = True
    intra_block_dense: bool = True

    @property
    def is_small_variant(self) -> bool:
        return self.variant == "small"

    @property
    def receptive_radius(self) -> int:
        """The maximum distance, in input pixels, at which a pixel affects the output."""
        dense_layer_count = self.blocks * self.layers
        if self.is_small_variant:
            return dense_layer_count + 2
        # Input compressions; L0, B0 and the convolution after the global compression; the tail.
        return dense_layer_count + self.blocks + 3 + 2

    @property
    def max_input_channels(self) -> int:
        """The maximum number of input channels of any convolution."""
        return max(self.features * (self.blocks + 1), self.features + self.growth * self.layers)

    def __str__(self) -> str:
        name = f"{self.variant}-{self.features}-{self.growth}-{self.blocks}-{self.layers}"
        if not self.inter_block_dense:
            name += "-chained-blocks"
        if not self.intra_block_dense:
            name += "-chained-layers"
        return name
