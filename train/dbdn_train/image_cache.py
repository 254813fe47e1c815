"""Decodes each image once into a memory-mapped file, so memory use is constant for any dataset."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.utils.cache import compute_sha256
from dbdn_cli.utils.errors import DbdnError, format_error
from dbdn_cli.utils.files import get_cache_directory, get_file_fingerprint, open_atomic_file
from dbdn_cli.utils.progress import Reporter
from dbdn_cli.utils.workers import map_with_progress


class CacheEntryError(DbdnError):
    # A DataLoader recreates a worker's exception with a traceback as its argument.
    def __init__(self, *arguments: object) -> None:
        super().__init__(
            f"{get_cache_directory() / 'decoded'}: an image was deleted or truncated during the "
            "run.\nRepeat the command to decode it again and resume."
        )


class CachedImage(NamedTuple):
    directory: Path
    digest: str
    height: int
    width: int
    # The user's own LR version of this image.
    lr: CachedImage | None = None

    @property
    def path(self) -> str:
        return f"{self.directory}/{self.digest}.rgb"

    def load_pixels(self) -> Pixels:
        # A new mapping per call leaves no file open and no page resident in the process.
        try:
            return np.asarray(np.memmap(self.path, mode="r", shape=(self.height, self.width, 3)))
        except (FileNotFoundError, ValueError) as error:
            raise CacheEntryError from error


type Images = list[CachedImage]


def compute_fingerprint(images: Images) -> str:
    digests = (image.digest + (image.lr.digest if image.lr else "") for image in images)
    digest = hashlib.sha256("".join(digests).encode())
    # Checkpoints store this string and compare it on resumption: its wording cannot change.
    return f"{len(images)} pictures, {digest.hexdigest()[:12]}"


def _format_digest(sha256: str, width: int) -> str:
    return f"{sha256[:32]}-{width}"


def _load_entry(entry_path: Path) -> CachedImage | None:
    """Return None if the entry or its pixels are missing or corrupt."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        image = CachedImage(entry_path.parent, **json.loads(entry_path.read_bytes()))
        path = Path(image.path)
        has_size = path.stat().st_size == image.height * image.width * 3
        if has_size and image.digest == _format_digest(compute_sha256(path), image.width):
            return image
    return None


def _cache_image(directory: Path, path: Path) -> CachedImage | str:
    """Return the cached image, or an error message if `path` is unreadable."""
    try:
        entry_path = directory / f"{get_file_fingerprint(path)}.json"
        if image := _load_entry(entry_path):
            return image
        pixels = read_opaque_pixels(path)
    except (OSError, DbdnError) as error:
        return format_error(error)
    height, width = pixels.shape[:2]
    pixels = np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3)))
    digest = _format_digest(hashlib.sha256(pixels.data).hexdigest(), width)
    with open_atomic_file(directory / f"{digest}.rgb") as file:
        file.write(pixels.data)
    with open_atomic_file(entry_path) as file:
        file.write(json.dumps({"digest": digest, "height": height, "width": width}).encode())
    return CachedImage(directory, digest, height, width)


def _cache_pair(lr_paths: Mapping[Path, Path], path: Path) -> CachedImage | str:
    directory = get_cache_directory() / "decoded" / "v1"
    hr = _cache_image(directory, path)
    if isinstance(hr, str) or path not in lr_paths:
        return hr
    lr = _cache_image(directory, lr_paths[path])
    return lr if isinstance(lr, str) else hr._replace(lr=lr)


def cache_images(
    paths: list[Path],
    min_size: int,
    thread_count: int,
    reporter: Reporter,
    lr_paths: Mapping[Path, Path] = {},
) -> Images:
    """Return the distinct usable images, sorted by digest. Warn about each skipped file."""
    cache_pair = partial(_cache_pair, lr_paths)
    results = map_with_progress(cache_pair, paths, thread_count, reporter, "Decoding")
    images = set()
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, str):
            reporter.warning(f"Skipped {result}")
        elif min(result.height, result.width) < min_size:
            reporter.warning(f"Skipped {path}: its width or height is under {min_size} pixels.")
        else:
            images.add(result)
    return sorted(images)
