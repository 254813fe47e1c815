"""Reads a model's file once, and identifies its format by its content."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from dbdn_cli.models.dbdn.weights import is_dbdn
from dbdn_cli.utils.errors import ModelError

type FileFormat = Literal["dbdn", "safetensors", "pth", "onnx"]


@dataclass(frozen=True)
class NetworkFile:
    """`path` is for messages only: the file may have been moved or replaced since it was read."""

    path: Path
    format: FileFormat
    content: bytes = field(repr=False)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def _detect_format(signature: bytes) -> FileFormat | None:
    if signature[4:9] == b"\0\0\0\0{":  # the header's 64-bit length, then its JSON
        return "safetensors"
    if signature.startswith((b"PK\3\4", b"\x80")):  # a ZIP archive; before torch 1.6, a pickle
        return "pth"
    if signature.startswith(b"\x08"):  # the protobuf field `ir_version`
        return "onnx"
    return None


def read_network_file(path: Path, allow_external_data: bool = True) -> NetworkFile:
    """With `allow_external_data`, an ONNX graph may have its tensors in files beside it."""
    if not path.is_file():
        raise ModelError(f"{path}: no such weights file.")
    try:
        with path.open("rb") as file:
            file_format = _detect_format(file.read(9))
            if file_format is None:
                raise ModelError(f"{path}: corrupt, or not a .safetensors, .pth or .onnx model.")
            file.seek(0)
            content = file.read()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}.") from error
    if file_format == "safetensors" and is_dbdn(path, content):
        file_format = "dbdn"
    elif file_format == "onnx":
        from dbdn_cli.models.onnx.external_data import embed_external_data

        content = embed_external_data(path, content, allow_external_data)
    return NetworkFile(path, file_format, content)
