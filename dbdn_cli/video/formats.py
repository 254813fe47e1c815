"""The container formats. This module does not import PyAV."""

import re
from dataclasses import dataclass
from pathlib import Path

from dbdn_cli.images import formats as image_formats


@dataclass(frozen=True)
class VideoFormat:
    name: str
    extensions: tuple[str, ...]
    signature: bytes  # a regular expression for the start of a file
    # FFmpeg's names. The demuxer is never left to FFmpeg, which would also follow playlists.
    demuxer: str
    muxer: str | None = None

    def __str__(self) -> str:
        return self.name


MOV = VideoFormat("MOV", (".mov", ".qt"), rb"....(ftypqt  |moov|mdat|wide|free)", "mov", "mov")
# The excluded brands are audio and Canon's raw images.
MP4 = VideoFormat("MP4", (".mp4", ".m4v", ".3gp"), rb"....ftyp(?!M4[ABP] |crx )", "mov", "mp4")
WEBM = VideoFormat("WebM", (".webm",), rb"\x1a\x45\xdf\xa3.{,40}webm", "matroska", "webm")
MKV = VideoFormat("MKV", (".mkv",), rb"\x1a\x45\xdf\xa3", "matroska", "matroska")

# In the order of detection.
_FORMATS = (
    MOV,
    MP4,
    WEBM,
    MKV,
    VideoFormat("AVI", (".avi",), rb"RIFF....AVI ", "avi"),
    VideoFormat("MPEG", (".mpg", ".mpeg", ".vob"), rb"\0\0\x01\xba", "mpeg"),
    # Packets of 188 bytes, or 192 with a timestamp. `.ts` is more often TypeScript.
    VideoFormat("MPEG-TS", (".mts", ".m2ts"), rb"(G.{187}){4}|(....G.{187}){4}", "mpegts"),
    VideoFormat("WMV", (".wmv",), rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", "asf"),
    VideoFormat("FLV", (".flv",), rb"FLV\x01", "flv"),
)
WRITABLE = [MP4, MOV, MKV, WEBM]
READ_EXTENSIONS = {extension for container in _FORMATS for extension in container.extensions}


def detect_format(path: Path) -> VideoFormat | None:
    """Detect the format from the file's content, ignoring its extension."""
    # AVIF and HEIC use MP4's container. TGA has no signature, so its matches prove nothing.
    if image_formats.detect_format(path) not in (None, image_formats.TGA):
        return None
    with path.open("rb") as file:
        header = file.read(1024)
    return next((item for item in _FORMATS if re.match(item.signature, header, re.DOTALL)), None)


def get_default_output_format(input_format: VideoFormat) -> VideoFormat:
    # MKV supports the most audio and subtitle codecs.
    return input_format if input_format in WRITABLE else MKV
