"""Reads and updates EXIF in place, so that offsets in maker notes and unknown tags stay valid."""

import math
import struct
from contextlib import suppress

from dbdn_cli.images.geometry import Resolution, Transform, convert_to_rational

PREFIX = b"Exif\0\0"
EMPTY = b"MM\0*\0\0\0\x08" + bytes(6)
ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
RESOLUTION_TAGS = {X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT}
_DENSITY_TAGS, _FOCAL_PLANE_DENSITY_TAGS = (X_RESOLUTION, Y_RESOLUTION), (41486, 41487)
_WIDTH, _HEIGHT, _EXIF_IFD, _PIXEL_WIDTH, _PIXEL_HEIGHT = 256, 257, 34665, 40962, 40963
_SUBJECT_TAGS = {37396, 41492}  # area and location
_IFD_POINTERS = {_EXIF_IFD, 34853, 40965}  # also GPS and interoperability
_THUMBNAIL_TAGS = ((513, 514), (273, 279))  # offset and length, as JPEG and as one strip
_SHORT, _LONG, _RATIONAL = 3, 4, 5
_NUMBER_LAYOUTS = {_SHORT: "H", _RATIONAL: "II", 8: "h", 10: "ii", 11: "f", 12: "d"}
_NO_UNIT, _INCH, _CENTIMETER = 1, 2, 3


class Exif:
    """Raises struct.error or ValueError if the first image file directory (IFD) is corrupt."""

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        if data[:2] not in (b"II", b"MM"):
            raise ValueError("invalid EXIF byte order")
        self._byte_order = "<" if data[:2] == b"II" else ">"
        self._ifd0, self._next_pointer = self._read_ifd(self._read("I", 4)[0])

    def _read(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self._byte_order + layout, self.data, offset)

    def _write(self, layout: str, offset: int, *values: int) -> None:
        struct.pack_into(self._byte_order + layout, self.data, offset, *values)

    def _read_ifd(self, start: int) -> tuple[dict[int, int], int]:
        """Return the offset of each tag's entry, and that of the pointer to the next IFD."""
        end = start + 2 + 12 * self._read("H", start)[0]
        return {self._read("HHII", entry)[0]: entry for entry in range(start + 2, end, 12)}, end

    def _read_number(self, entry: int | None) -> float:
        if entry is None:
            return 0
        _, data_type, _, value = self._read("HHII", entry)
        layout = _NUMBER_LAYOUTS.get(data_type, "I")
        offset = value if struct.calcsize(layout) > 4 else entry + 8
        with suppress(struct.error, ZeroDivisionError):
            number, *denominator = self._read(layout, offset)
            return number / math.prod(denominator) if math.isfinite(number) else 0
        return 0

    def _find_entries(self) -> dict[int, int]:
        """The offset of each tag's entry in the first IFD and in the EXIF IFD."""
        with suppress(struct.error, KeyError):
            return self._read_ifd(int(self._read_number(self._ifd0[_EXIF_IFD])))[0] | self._ifd0
        return self._ifd0

    def _write_densities(self, entries: list[int | None], resolution: Resolution) -> None:
        # Append the new values, since the two tags may share one old value.
        for entry, density in zip(entries, resolution[:2], strict=True):
            if entry and self._read_number(entry) != density:
                self.data += bytes(len(self.data) % 2)
                self._write("HII", entry + 2, _RATIONAL, 1, len(self.data))
                self.data += struct.pack(f"{self._byte_order}II", *convert_to_rational(density))

    @property
    def tags(self) -> set[int]:
        return self._find_entries().keys() - _IFD_POINTERS

    @property
    def orientation(self) -> float:
        """0 if the tag is missing."""
        return self._read_number(self._ifd0.get(ORIENTATION))

    @property
    def resolution(self) -> Resolution | None:
        x, y = (self._read_number(self._ifd0.get(tag)) for tag in _DENSITY_TAGS)
        unit = self._read_number(self._ifd0.get(RESOLUTION_UNIT)) or _INCH
        if unit == _CENTIMETER:
            return Resolution(x * 2.54, y * 2.54)
        # Writers that know no resolution store 1:1 without a unit.
        return Resolution(x, y, unit == _INCH) if unit == _INCH or (x, y) != (1, 1) else None

    def _remove_thumbnail(self) -> None:
        (start,) = self._read("I", self._next_pointer)
        self._write("I", self._next_pointer, 0)
        tags = self._read_ifd(start)[0] if start else {}
        for tag_pair in _THUMBNAIL_TAGS:
            offset, length = (int(self._read_number(tags.get(tag))) for tag in tag_pair)
            end = offset + length
            if self._next_pointer < offset < end or 8 <= offset < end <= self._read("I", 4)[0]:
                self.data[offset:end] = bytes(length) if end < len(self.data) else b""

    def _transform_subject(self, entry: int, transform: Transform) -> None:
        """A center, then a diameter or a width and height. Raises if it cannot be mapped."""
        _, data_type, count, offset = self._read("HHII", entry)
        if data_type not in (_SHORT, _LONG) or count not in (2, 3, 4):
            raise ValueError("invalid subject area")
        layout = f"{count}{'H' if data_type == _SHORT else 'I'}"
        offset = entry + 8 if layout == "2H" else offset
        x, y, *lengths = self._read(layout, offset)
        if count == 4:
            values = transform.map_area(x, y, *lengths)
        else:
            diameters = [round(length * transform.scale_factor) for length in lengths]
            values = transform.map_area(x, y, 0, 0)[:2] + diameters
        self._write(layout, offset, *values)

    def add_resolution_tags(self) -> None:
        """Add empty tags for `set_resolution`. The new IFD is appended, so no offset changes."""
        if self._ifd0.keys() >= RESOLUTION_TAGS:
            return
        entries = {tag: struct.pack(f"{self._byte_order}H10x", tag) for tag in RESOLUTION_TAGS}
        entries |= {tag: bytes(self.data[start : start + 12]) for tag, start in self._ifd0.items()}
        self.data += bytes(len(self.data) % 2)
        start = len(self.data)
        self.data += struct.pack(f"{self._byte_order}H", len(entries))
        self.data += b"".join(entries[tag] for tag in sorted(entries)) + bytes(4)
        self._write("I", 4, start)
        self._ifd0, self._next_pointer = self._read_ifd(start)

    def set_resolution(self, resolution: Resolution) -> None:
        """Overwrite the resolution tags that exist."""
        if entry := self._ifd0.get(RESOLUTION_UNIT):
            self._write("HIHH", entry + 2, _SHORT, 1, _INCH if resolution.is_dpi else _NO_UNIT, 0)
        self._write_densities([self._ifd0.get(tag) for tag in _DENSITY_TAGS], resolution)

    def transform(self, transform: Transform, resolution: Resolution | None) -> list[str]:
        """Describe the output, which has `resolution`. Return the names of what was dropped."""
        tags, dropped = self._find_entries(), []
        width, height = transform.output_size
        sizes = {_WIDTH: width, _PIXEL_WIDTH: width, _HEIGHT: height, _PIXEL_HEIGHT: height}
        for tag in sizes.keys() & tags.keys():
            self._write("HII", tags[tag] + 2, _LONG, 1, sizes[tag])
        for tag in _IFD_POINTERS & tags.keys():  # EXIF lacks TIFF's IFD type
            self._write("H", tags[tag] + 2, _LONG)
        if transform.orientation and ORIENTATION in tags:
            self._write("HIHH", tags[ORIENTATION] + 2, _SHORT, 1, 1, 0)
        for tag in _SUBJECT_TAGS & tags.keys():
            try:
                self._transform_subject(tags[tag], transform)
            except struct.error, ValueError:
                self._write("HII", tags[tag] + 2, _SHORT, 0, 0)  # no values
                dropped.append("EXIF subject area")
        with suppress(struct.error):
            self._remove_thumbnail()
        with suppress(struct.error):  # a corrupt thumbnail can overlap the entries
            self._transform_resolutions(tags, transform, resolution)
        return dropped

    def _transform_resolutions(
        self, tags: dict[int, int], transform: Transform, resolution: Resolution | None
    ) -> None:
        focal_plane_entries = [tags.get(tag) for tag in _FOCAL_PLANE_DENSITY_TAGS]
        x, y = map(self._read_number, focal_plane_entries)
        if x or y:
            focal_plane = transform.map_resolution(Resolution(x or y, y or x))
            self._write_densities(focal_plane_entries, focal_plane)
        if resolution:
            self.set_resolution(resolution)


def parse_exif(data: bytes | None) -> Exif | None:
    with suppress(struct.error, ValueError):
        return Exif((data or b"").removeprefix(PREFIX))
    return None
