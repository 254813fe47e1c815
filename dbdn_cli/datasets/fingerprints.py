"""Identifies a standard test set by its pixels, independently of file names."""

import hashlib
from pathlib import Path

from dbdn_cli.images.pixels import convert_to_rgb
from dbdn_cli.images.read import read_opaque_pixels

# Copies differ in how much was cropped at the right and bottom, so hash only a corner.
_CORNER_SIZE = 192
# The image count, pixel count and digest of the files in downloads.tsv.
_FINGERPRINTS = {
    "Set5": (5, 567_456, "47c300e8ac536114"),
    "Set14": (14, 3_222_840, "8fa2f79e9ab8c026"),
    "BSD100": (100, 15_360_000, "65f3d63d2fe03556"),
    "Urban100": (100, 77_431_360, "f3d012ac56da2886"),
}


def matches_fingerprint(name: str, paths: list[Path]) -> bool:
    """Compare the image count, the total pixel count and an order-independent digest."""
    expected_image_count, expected_pixel_count, expected_digest = _FINGERPRINTS[name]
    if len(paths) != expected_image_count:
        return False
    pixel_count, digests = 0, []
    for image in map(read_opaque_pixels, paths):
        pixel_count += image.shape[0] * image.shape[1]
        corner = convert_to_rgb(image[:_CORNER_SIZE, :_CORNER_SIZE])
        digests.append(hashlib.sha256(corner.tobytes()).digest())
    digest = hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
    return digest == expected_digest and abs(pixel_count / expected_pixel_count - 1) < 0.05
