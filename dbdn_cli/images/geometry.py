"""Maps the positions and resolutions that metadata stores from an input to its output."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

# The axes to flip for each EXIF orientation. Orientations 5 to 8 are transposed first.
FLIP_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}
_MAX_DENSITY = 10**7


class Resolution(NamedTuple):
    """Pixels per inch, or per an unspecified unit, which still gives the pixel aspect ratio."""

    x: float
    y: float
    is_dpi: bool = True

    @property
    def is_valid(self) -> bool:
        return all(1 / _MAX_DENSITY < density < _MAX_DENSITY for density in (self.x, self.y))

    def get_ratio(self) -> tuple[int, int]:
        """x:y as 16-bit integers."""
        return convert_to_rational(self.x / self.y, 2**16 - 1)


def convert_to_rational(value: float, max_term: int = 2**31 - 1) -> tuple[int, int]:
    """A positive numerator and denominator of at most `max_term`."""
    value = min(max(value, 1 / max_term), max_term)
    return Fraction(value).limit_denominator(int(max_term / max(value, 1))).as_integer_ratio()


class Box(NamedTuple):
    """A region in pixels, which may be fractional. The first pixel covers 0 to 1."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def size(self) -> tuple[float, float]:
        return self.right - self.left, self.bottom - self.top

    def scale(self, x: float, y: float) -> Box:
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)

    def translate(self, x: float, y: float) -> Box:
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)


@dataclass(frozen=True)
class Transform:
    """Crops to `box`, applies an EXIF `orientation`, then scales. Sizes are (width, height)."""

    input_size: tuple[int, int]
    output_size: tuple[int, int]
    scale_factor: float = 1  # before `output_size` was rounded
    orientation: int | None = None  # None leaves the orientation tags unchanged
    box: Box | None = None
    dpi: float | None = None  # replaces the input's resolution

    @property
    def region(self) -> Box:
        """The part of the input that the output shows."""
        return self.box or Box(0, 0, *self.input_size)

    @property
    def preserves_relative_points(self) -> bool:
        return not (self.is_reoriented or self.box)

    @property
    def is_reoriented(self) -> bool:
        return self.orientation not in (None, 1)

    def swap_axes[T](self, x: T, y: T) -> tuple[T, T]:
        """Swap a horizontal and a vertical quantity if the orientation transposes the image."""
        return (y, x) if (self.orientation or 1) >= 5 else (x, y)

    def map_relative_point(self, x: float, y: float) -> tuple[float, float]:
        """Map a point whose coordinates are fractions of the width and the height."""
        if box := self.box:
            x = (x * self.input_size[0] - box.left) / box.size[0]
            y = (y * self.input_size[1] - box.top) / box.size[1]
        x, y = self.swap_axes(x, y)
        axes = FLIP_AXES[self.orientation or 1]
        return 1 - x if 1 in axes else x, 1 - y if 0 in axes else y

    def map_relative_area(
        self, x: float, y: float, width: float, height: float
    ) -> tuple[float, float, float, float]:
        """Map a relative center and size. Raises ValueError if the center is cropped off."""
        center = self.map_relative_point(x, y)
        if not self.box:
            return *center, *self.swap_axes(width, height)
        if not all(0 <= value <= 1 for value in center):
            raise ValueError("the area is outside the crop")
        corners = [self.map_relative_point(x + s * width, y + s * height) for s in (-0.5, 0.5)]
        (left, right), (top, bottom) = (
            sorted(min(max(value, 0), 1) for value in axis) for axis in zip(*corners, strict=True)
        )
        return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top

    def map_area(self, x: int, y: int, width: int, height: int) -> list[int]:
        """As `map_relative_area`, with values in pixels."""
        values = zip((x, y, width, height), self.input_size * 2, strict=True)
        area = self.map_relative_area(*(value / size for value, size in values))
        return [round(value * size) for value, size in zip(area, self.output_size * 2, strict=True)]

    def map_resolution(self, resolution: Resolution) -> Resolution:
        x, y = self.swap_axes(resolution.x, resolution.y)
        return Resolution(x * self.scale_factor, y * self.scale_factor, resolution.is_dpi)
