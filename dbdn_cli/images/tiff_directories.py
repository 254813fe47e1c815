"""Reads the image file directories (IFDs) of a TIFF file or an EXIF block that may be corrupt."""

import io
import logging
import struct
from collections import Counter
from typing import Any, BinaryIO

import tifftools

logging.getLogger("tifftools").setLevel(logging.CRITICAL)

type Directory = dict[str, Any]
_MAX_VISITS = 64


class _LoopGuard(io.RawIOBase):
    """Detects IFD cycles, which tifftools does not. Only in an IFD does it read twice per seek."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._reads_since_seek = file, 0
        self._visits: Counter[int] = Counter()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._reads_since_seek = 0
        return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def read(self, size: int = -1) -> bytes:
        self._reads_since_seek += 1
        if self._reads_since_seek == 2:
            self._visits[self.tell()] += 1
            if self._visits[self.tell()] > _MAX_VISITS:
                raise ValueError("its IFDs form a loop")
        return self._file.read(size)


def _drop_empty_tags(directory: Directory, file: BinaryIO) -> Directory:
    tags = {tag: entry for tag, entry in directory["tags"].items() if "data" in entry}
    for entry in tags.values():
        if "ifds" in entry:
            chains = entry["ifds"]
            entry["ifds"] = [[_drop_empty_tags(ifd, file) for ifd in chain] for chain in chains]
    return directory | {"tags": tags, "path_or_fobj": file}


def read_directories(file: BinaryIO) -> list[Directory]:
    """Read the main IFD chain, without tags whose values are missing. Raises ValueError."""
    try:
        directories = tifftools.read_tiff(_LoopGuard(file))["ifds"]
    except (tifftools.TifftoolsError, struct.error, TypeError, RecursionError) as error:
        raise ValueError("its tags cannot be read") from error
    if not directories:
        raise ValueError("it is truncated")
    return [_drop_empty_tags(directory, file) for directory in directories]


def is_chain_complete(file: BinaryIO, last: Directory) -> bool:
    """tifftools and libvips silently stop at an IFD pointer past the end of a truncated file."""
    count_bytes, entry_bytes, pointer_bytes = (8, 20, 8) if last["bigtiff"] else (2, 12, 4)
    file.seek(last["offset"] + count_bytes + entry_bytes * last["tagcount"])
    return not any(file.read(pointer_bytes))
