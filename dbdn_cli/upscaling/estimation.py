"""Estimates the duration of a job, from timings of small samples on this machine."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from tempfile import NamedTemporaryFile
from typing import BinaryIO, cast

import numpy as np

from dbdn_cli.images import formats
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.image_file import Frame, ImageFile
from dbdn_cli.images.metadata import Metadata
from dbdn_cli.images.raster import Raster
from dbdn_cli.images.write import write_image
from dbdn_cli.upscaling.interpolation import resize_raster
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.upscaling.sizing import ResizePlan

# A sample grows until it takes this long, which hides the fixed costs of a call.
_MIN_SAMPLE_SECONDS = 0.15
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 32, 1024


def _create_sample(size: int) -> Raster:
    """A gradient with grain: it compresses like a photo, and has no flat region to skip."""
    grain = np.random.default_rng(0).integers(8, size=(size, size, 3), dtype=np.uint8)
    return Raster.from_pixels(grain + np.linspace((0, 60, 120), 240, size).astype(np.uint8))


def _measure_seconds_per_pixel(process: Callable[[Raster], object], padding: int = 0) -> float:
    """`process` also computes `padding` pixels on each side of its input."""
    process(_create_sample(_MIN_SAMPLE_SIZE))  # loads libraries and creates sessions
    size = _MIN_SAMPLE_SIZE
    while True:
        sample, start = _create_sample(size), time.perf_counter()
        process(sample)
        seconds = time.perf_counter() - start
        if seconds >= _MIN_SAMPLE_SECONDS or size >= _MAX_SAMPLE_SIZE:
            return seconds / (size + 2 * padding) ** 2
        size *= 2


class TimeEstimator:
    """Times each network, the resize and each encoder at most once."""

    def __init__(self, upscaler: RasterUpscaler) -> None:
        self._upscaler = upscaler
        self._get_network_cost = cache(self._measure_network)
        self._get_resize_cost = cache(partial(_measure_seconds_per_pixel, self._resize_sample))
        self._get_encoder_cost = cache(self._measure_encoder)

    def _get_padding(self, scale: int) -> int:
        assert self._upscaler.model
        descriptor = self._upscaler.model.get_descriptor(scale)
        return (descriptor.receptive_radius or 0) if descriptor.padding_mode else 0

    def _measure_network(self, scale: int) -> float:
        return _measure_seconds_per_pixel(
            lambda sample: self._upscaler.upscale_raster(sample, scale).collect(),
            self._get_padding(scale),
        )

    def _resize_sample(self, sample: Raster) -> None:
        size = sample.width + 1, sample.height + 1
        resize_raster(sample, size, None, self._upscaler.workers).collect()

    def _measure_encoder(self, output_format: ImageFormat, lossless: bool) -> float:
        def encode_sample(sample: Raster) -> None:
            image = ImageFile(formats.PNG, [Frame(sample, Metadata())], lossless)
            with NamedTemporaryFile() as file:  # the TIFF writer needs a path
                write_image(
                    cast(BinaryIO, file), image, output_format, None, False, self._upscaler.workers
                )

        return _measure_seconds_per_pixel(encode_sample)

    def estimate_plan_seconds(self, plan: ResizePlan) -> float:
        """Return the time for the network passes and the resize of one image."""
        seconds, size = 0.0, plan.input_size
        for scale, (width, height) in self._upscaler.plan_passes(plan):
            margin = 2 * self._get_padding(scale)
            seconds += (width + margin) * (height + margin) * self._get_network_cost(scale)
            size = width * scale, height * scale
        if size != plan.output_size:
            seconds += max(map(math.prod, (size, plan.output_size))) * self._get_resize_cost()
        return seconds

    def estimate_seconds(self, width: int, height: int) -> float:
        """Return the time to upscale a `width`×`height` input, without decoding and encoding."""
        return self.estimate_plan_seconds(self._upscaler.plan_resize(width, height))

    def estimate_encoding_seconds(
        self, output_format: ImageFormat, lossless: bool, pixel_count: int
    ) -> float:
        return pixel_count * self._get_encoder_cost(output_format, lossless)
