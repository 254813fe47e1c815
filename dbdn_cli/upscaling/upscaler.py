"""The Python API."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import Raster
from dbdn_cli.upscaling.arguments import check_flag, check_number, check_type
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import DEFAULT_MAX_MEGAPIXELS, Fit, ResizePlan

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from dbdn_cli.upscaling.file_io import PathOrFile

type ProgressFunction = Callable[[float], object]


@dataclass(frozen=True)
class FileResult:
    """What `Upscaler.upscale_file` wrote. The size is that of the first frame."""

    width: int
    height: int
    format: str  # the usual extension without its dot, such as "jpg"
    warnings: tuple[str, ...]  # one for each thing that was dropped, changed or skipped


class _PixelCounter:
    def __init__(self, total: int, progress: ProgressFunction | None) -> None:
        if progress is not None:
            check_type("progress", progress, Callable, "a function")  # type: ignore[arg-type]
        self._done, self._total, self._progress = 0, total, progress
        self.add_pixels(0)

    def add_pixels(self, pixel_count: int) -> None:
        self._done += pixel_count
        if self._progress:
            self._progress(self._done / self._total)


class Upscaler(RasterUpscaler):
    """Upscales files, Pillow images, arrays and tensors. The options are those of `dbdn upscale`.

    An instance is thread-safe, and can be pickled. Invalid arguments raise `DbdnError`.

    >>> result = Upscaler(model="photo", scale=3)(image)
    """

    def __call__[T: (Pixels, Image, Tensor)](
        self,
        image: T,
        scale: float | None = None,
        *,
        width: int | str | None = None,
        height: int | str | None = None,
        dpi: float | None = None,
        fit: Fit | None = None,
        progress: ProgressFunction | None = None,
    ) -> T:
        """Return a new image of the same type, layout and dtype, and on the same device.

        An array or tensor is (H, W), (H, W, C) or (N, H, W, C), with C from 1 to 4: gray or RGB,
        then alpha. Its values are uint8, uint16, or floats from 0 to 1.

        `scale`, `width` or `height` replaces the constructor's size. `progress` gets the fraction
        that is done, from 0 to 1, and cancels the call by raising.
        """
        from dbdn_cli.upscaling.array_conversion import convert_input

        size = self.resolve_output_size(scale=scale, width=width, height=height, dpi=dpi, fit=fit)
        batch = convert_input(image)
        count, input_height, input_width, channels = batch.pixels.shape
        plan: ResizePlan = self.plan_resize(input_width, input_height, size)
        for warning in plan.warnings:
            warnings.warn(f"image: {warning}", stacklevel=2)
        counter = _PixelCounter(count * math.prod(plan.output_size), progress)
        outputs = np.empty((count, *plan.output_size[::-1], channels), batch.pixels.dtype)
        for pixels, output in zip(batch.pixels, outputs, strict=True):
            raster = self.upscale_raster(Raster.from_pixels(pixels), plan)
            top = 0
            for strip in raster.strips:
                output[top : top + len(strip)] = strip
                top += len(strip)
                counter.add_pixels(len(strip) * raster.width)
        result: T = batch.convert_output(outputs, plan.transform)
        return result

    def upscale_file(
        self,
        source: PathOrFile,
        destination: PathOrFile,
        scale: float | None = None,
        *,
        width: int | str | None = None,
        height: int | str | None = None,
        dpi: float | None = None,
        fit: Fit | None = None,
        format: str | None = None,
        quality: int | None = None,
        strip: bool = False,
        overwrite: bool = False,
        max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
        progress: ProgressFunction | None = None,
    ) -> FileResult:
        """Upscale an image file as `dbdn upscale` does, with all of its frames and metadata.

        `source` and `destination` are paths, or binary file objects, which are used from their
        current position and left open. `destination` gets a complete image or nothing. The format
        is `format`, else that of the destination's extension, else the source's.

        Raises `DbdnError` before decoding if the input or the output exceeds `max_megapixels`.
        """
        from dbdn_cli.upscaling import file_io
        from dbdn_cli.upscaling.file_conversion import ConversionOptions, plan_conversion

        size = self.resolve_output_size(scale=scale, width=width, height=height, dpi=dpi, fit=fit)
        if quality is not None:
            check_number("quality", quality, 1, 100, integer=True)
        check_number("max_megapixels", max_megapixels, 0)
        check_flag("strip", strip)
        check_flag("overwrite", overwrite)
        file_io.check_files(source, destination)
        output_format = file_io.choose_output_format(destination, format)
        options = ConversionOptions(quality and int(quality), strip, max_megapixels)
        with file_io.open_source(source) as path:
            conversion = plan_conversion(path, self, output_format, options, output_size=size)
            with file_io.open_destination(destination, source, overwrite) as file:
                counter = _PixelCounter(conversion.pixel_count, progress)
                messages = conversion.write(file, counter.add_pixels)
        extension = conversion.output_format.extensions[0][1:]
        return FileResult(*conversion.plans[0].output_size, extension, tuple(messages))
