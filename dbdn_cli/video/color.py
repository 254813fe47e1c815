"""Converts video frames to RGB pixels and back. Primaries and transfer are never converted."""

from dataclasses import dataclass, replace
from typing import Self

from av import VideoFrame
from av.video.reformatter import (
    ChromaLocation,
    ColorRange,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.utils.errors import DbdnError

# The matrix coefficients of ITU-T H.273.
_RGB, _BT709, _UNSPECIFIED, _BT601_PAL, _BT601_NTSC, _BT2020 = 0, 1, 2, 5, 6, 9
_SUPPORTED_MATRICES = (_BT709, 4, _BT601_PAL, _BT601_NTSC, 7, _BT2020)
_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "Dolby Vision IPT"}
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# Without the last two flags, a round trip darkens the luma by one 8-bit value.
_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def get_bit_depth(frame: VideoFrame) -> int:
    return max(component.bits for component in frame.format.components)


def _guess_matrix(width: int, height: int, transfer: int) -> int:
    """What players assume for a video without a tag, whichever way it is rotated."""
    if transfer in _HDR_TRANSFERS:
        return _BT2020
    return _BT709 if max(width, height) >= 1280 or min(width, height) > 576 else _BT601_NTSC


@dataclass(frozen=True)
class ColorFormat:
    matrix: int
    is_matrix_tagged: bool
    range: int
    primaries: int
    transfer: int
    is_10_bit: bool

    @classmethod
    def from_frame(cls, frame: VideoFrame) -> Self:
        matrix, is_rgb = frame.colorspace, frame.format.is_rgb or frame.format.has_palette
        is_tagged = not is_rgb and matrix not in (_RGB, _UNSPECIFIED, 3)  # 3 is reserved
        if not is_tagged:
            matrix = _guess_matrix(frame.width, frame.height, frame.color_trc)
        elif matrix not in _SUPPORTED_MATRICES:
            name = _MATRIX_NAMES.get(matrix, matrix)
            raise DbdnError(f"its color matrix ({name}) is not supported. Convert it to BT.709.")
        is_full_range = frame.color_range == ColorRange.JPEG and not is_rgb
        return cls(
            matrix,
            is_tagged,
            ColorRange.JPEG if is_full_range else ColorRange.MPEG,
            frame.color_primaries,
            frame.color_trc,
            get_bit_depth(frame) > 8,
        )

    @property
    def pixel_format(self) -> str:
        """The output's. Hardware decoders support only 4:2:0."""
        return "yuv420p10le" if self.is_10_bit else "yuv420p"

    @property
    def _rgb_format(self) -> str:
        return "rgb48le" if self.is_10_bit else "rgb24"

    def resize(self, width: int, height: int) -> Self:
        """A guessed matrix changes with the size, so that players which ignore tags agree."""
        if self.is_matrix_tagged:
            return self
        return replace(self, matrix=_guess_matrix(width, height, self.transfer))

    def convert_to_rgb(
        self, frame: VideoFrame, size: tuple[int, int], reformatter: VideoReformatter
    ) -> Pixels:
        if frame.colorspace not in _SUPPORTED_MATRICES and not frame.format.is_rgb:
            frame.colorspace = self.matrix
        frame.chroma_location = frame.chroma_location or ChromaLocation.LEFT  # as players assume
        rgb = reformatter.reformat(
            frame, *size, self._rgb_format, interpolation=_INTERPOLATION, threads=1
        )
        return rgb.to_ndarray()

    def convert_from_rgb(self, pixels: Pixels, reformatter: VideoReformatter) -> VideoFrame:
        rgb = VideoFrame.from_numpy_buffer(pixels, self._rgb_format)
        rgb.color_primaries, rgb.color_trc = self.primaries, self.transfer
        rgb.chroma_location = ChromaLocation.LEFT  # the result inherits it
        frame = reformatter.reformat(
            rgb,
            format=self.pixel_format,
            dst_colorspace=self.matrix,
            dst_color_range=self.range,
            interpolation=_INTERPOLATION,
            threads=1,
        )
        frame.colorspace = self.matrix
        return frame
