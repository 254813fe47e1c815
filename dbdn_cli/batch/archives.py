"""Reads and writes the members of a ZIP or CBZ file. A member's name is never used as a path."""

import shutil
import stat
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import IO

from dbdn_cli.batch.job_plan import NoPagesError, UnusableContainerError
from dbdn_cli.images.discovery import is_image_name
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.formatting import escape_unprintable, format_bytes

# An archive may expand to this multiple of its size, and always to the minimum.
_MAX_EXPANSION_RATIO, _MIN_EXPANSION_LIMIT = 100, 500 * 10**6
_MAX_MEMBER_COUNT = 100_000
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_CHUNK_BYTES = 2**20
# Windows, Unix and macOS store the time in UTC there. `date_time` has no time zone.
_TIMESTAMP_FIELD_IDS = (0x000A, 0x5455, 0x5855)

# A name that is repeated in the input is repeated in the output.
warnings.filterwarnings("ignore", "Duplicate name", UserWarning, "zipfile")


class _LegacyZipInfo(zipfile.ZipInfo):
    """Keeps the bytes of a name in an undeclared encoding, such as Shift JIS.

    zipfile decodes such a name as CP437, and would write that mojibake as UTF-8.
    """

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:  # noqa: N802
        return self.filename.encode("cp437"), self.flag_bits & ~_UTF8_FLAG


def _has_legacy_name(member: zipfile.ZipInfo) -> bool:
    # `filename` differs if an extra field has the name in Unicode.
    return not member.flag_bits & _UTF8_FLAG and member.filename == member.orig_filename


def format_member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if _has_legacy_name(member):
        with suppress(UnicodeError):  # macOS writes UTF-8 without declaring it
            name = name.encode("cp437").decode()
    return escape_unprintable(name)


def is_page(member: zipfile.ZipInfo) -> bool:
    if member.is_dir() or stat.S_ISLNK(member.external_attr >> 16):
        return False
    return is_image_name(PureWindowsPath(member.filename))  # splits at both / and \


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if not any(map(is_page, members)):
        raise NoPagesError("contains no images in a supported format.")
    size = sum(member.file_size for member in members)
    if size > max(_MAX_EXPANSION_RATIO * path.stat().st_size, _MIN_EXPANSION_LIMIT):
        cause = f"expands to {format_bytes(size)}, more than {_MAX_EXPANSION_RATIO} times its size"
    elif len(members) > _MAX_MEMBER_COUNT:
        cause = f"has {len(members):,} members, more than {_MAX_MEMBER_COUNT:,}"
    elif any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
        cause = "is encrypted"
    else:
        return
    raise UnusableContainerError(f"{cause}. Extract it, and use `dbdn batch`.")


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Check the limits against the declared sizes, beyond which zipfile never decompresses."""
    try:
        archive = zipfile.ZipFile(path)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt directory raises arbitrary exception types
        if isinstance(error, OSError) and error.filename:
            raise UnusableContainerError(f"{error.strerror}.") from error
        cause = "is corrupt, or not ZIP. If it is RAR or 7z, extract it, and use `dbdn batch`."
        raise UnusableContainerError(cause) from error
    with archive:
        _check_members(path, archive.infolist())
        yield archive


def _iter_chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(member) as source:
            while chunk := source.read(_CHUNK_BYTES):
                yield chunk
    except MemoryError:
        raise
    except NotImplementedError as error:
        cause = "its compression method is not supported. Extract it, and use `dbdn batch`."
        raise DbdnError(cause) from error
    except Exception as error:  # each decompressor has its own exception type
        raise DbdnError("its data in the archive is corrupt.") from error


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: IO[bytes]) -> None:
    file.writelines(_iter_chunks(archive, member))


def _iter_timestamp_fields(extra: bytes) -> Iterator[bytes]:
    """Other extra fields may describe the old name, size or compression."""
    while len(extra) >= 4:
        field_id, size = struct.unpack_from("<HH", extra)
        if field_id in _TIMESTAMP_FIELD_IDS:
            yield extra[: 4 + size]
        extra = extra[4 + size :]


def _create_header(
    member: zipfile.ZipInfo, name: str, size: int, compress: bool
) -> zipfile.ZipInfo:
    header_type = _LegacyZipInfo if _has_legacy_name(member) else zipfile.ZipInfo
    header = header_type(name, member.date_time)
    header.comment, header.create_system = member.comment, member.create_system
    header.external_attr, header.internal_attr = member.external_attr, member.internal_attr
    header.extra = b"".join(_iter_timestamp_fields(member.extra))
    header.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    header.file_size = size  # decides whether the member needs ZIP64
    return header


def copy_member(source: zipfile.ZipFile, member: zipfile.ZipInfo, output: zipfile.ZipFile) -> None:
    is_compressed = member.compress_type != zipfile.ZIP_STORED
    header = _create_header(member, member.filename, member.file_size, is_compressed)
    with output.open(header, "w") as file:
        read_member(source, member, file)


def write_member(
    output: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, path: Path, compress: bool
) -> None:
    """Write the content of `path` as `name`, with the date and attributes of `member`."""
    header = _create_header(member, name, path.stat().st_size, compress)
    with path.open("rb") as source, output.open(header, "w") as file:
        shutil.copyfileobj(source, file, _CHUNK_BYTES)
