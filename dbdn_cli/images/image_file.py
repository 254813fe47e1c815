"""An open image file. Pixels are decoded as the frames' rasters are read, in order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster


@dataclass(frozen=True)
class Frame:
    raster: Raster
    metadata: Metadata


@dataclass(frozen=True)
class Animation:
    # Milliseconds for each frame. A function, since an AVIF must be decoded to get them.
    get_durations: Callable[[], list[float]]
    loop_count: int  # 0 means infinite


@dataclass(frozen=True)
class ImageFile:
    format: ImageFormat
    frames: list[Frame]
    lossless: bool = True
    animation: Animation | None = None
    # Data that the reader dropped.
    warnings: tuple[str, ...] = ()
    # Whether another file of the same format follows, as in the output of ffmpeg's image2pipe.
    is_concatenated: bool = False
    # An estimate of the memory that decoding needs for complete frames.
    buffered_bytes: int = 0

    @property
    def pixel_count(self) -> int:
        return sum(frame.raster.width * frame.raster.height for frame in self.frames)

    @property
    def timing(self) -> Animation:
        """The animation, or one second per frame for the pages of a document."""
        return self.animation or Animation(lambda: [1000] * len(self.frames), 0)

    def wrap_strips(self, wrap: Callable[[Iterable[Pixels]], Iterable[Pixels]]) -> ImageFile:
        """Pass each frame's stream of strips through `wrap`, which must preserve its layout."""
        frames = [
            replace(frame, raster=replace(frame.raster, strips=wrap(frame.raster.strips)))
            for frame in self.frames
        ]
        return replace(self, frames=frames)


def get_primary_image_warnings(image_count: int) -> tuple[str, ...]:
    """The images in an AVIF or HEIC file are a collection, such as a burst, and no animation."""
    return (f"only the primary of its {image_count} images was used.",) if image_count > 1 else ()
