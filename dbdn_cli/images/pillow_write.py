"""Writes BMP and TGA, and the frames of other formats that Pillow encodes."""

from typing import Any, BinaryIO

from PIL import Image

from dbdn_cli.images.image_file import ImageFile
from dbdn_cli.images.pillow_conversion import convert_to_pillow
from dbdn_cli.images.pixels import convert_to_rgb
from dbdn_cli.images.raster import Raster
from dbdn_cli.utils.workers import WorkerPool


class _LazyFrame(Image.Image):
    """Reads its pixels when Pillow's encoder loads it, and replaces the previous frame's."""

    def __init__(self, raster: Raster, loaded: list[_LazyFrame]) -> None:
        super().__init__()
        self._raster, self._loaded = raster, loaded
        self._size = raster.width, raster.height
        self._mode = ("L", "LA", "RGB", "RGBA")[raster.channels - 1]

    def load(self) -> Any:
        if self._im is None:
            while self._loaded:
                self._loaded.pop().close()
            self.im = convert_to_pillow(self._raster.collect()).im
            self._loaded.append(self)
        return super().load()


def save_frames(file: BinaryIO, image: ImageFile, workers: WorkerPool, **options: Any) -> None:
    """Encode WebP or AVIF, which may be animated."""
    metadata = image.frames[0].metadata
    options.update(icc_profile=metadata.icc, exif=metadata.exif or b"", xmp=metadata.xmp or b"")
    if len(image.frames) == 1:
        still = convert_to_pillow(image.frames[0].raster.collect())
        workers.call(lambda: still.save(file, **options))
        return
    durations = [round(duration) for duration in image.timing.get_durations()]
    options.update(save_all=True, duration=durations, loop=image.timing.loop_count)
    first, loaded = convert_to_pillow(image.frames[0].raster.collect()), list[_LazyFrame]()
    # Not in a worker, since loading a frame uses the workers.
    rest = [_LazyFrame(frame.raster, loaded) for frame in image.frames[1:]]
    first.save(file, append_images=rest, **options)


def write_tga(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    convert_to_pillow(image.frames[0].raster.collect()).save(file, "TGA")


def write_bmp(file: BinaryIO, image: ImageFile, quality: int | None, workers: WorkerPool) -> None:
    raster, dpi = image.frames[0].raster, image.frames[0].metadata.dpi or (0, 0)
    if raster.channels == 2:  # BMP has no gray with alpha
        raster = raster.map(convert_to_rgb)
    convert_to_pillow(raster.collect()).save(file, "BMP", dpi=dpi)
