"""The weights format: a safetensors file whose metadata describes its network."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize
from safetensors.numpy import load, save

from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.utils.errors import ModelError
from dbdn_cli.utils.files import open_atomic_file

# Version 2 added the folded int8 layout, and the keys for dense connections.
FORMAT_VERSION = 2
Tensors = dict[str, NDArray[Any]]


class Header(msgspec.Struct, frozen=True):
    network: NetworkConfig
    scale: Annotated[int, msgspec.Meta(ge=2, le=4)]
    provenance: dict[str, Any] = {}
    format: int = FORMAT_VERSION


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Weights:
    """A weights file in memory. Its tensors come in groups: `network`, `int8` and `optimizer`."""

    path: Path
    header: Header
    shapes: dict[str, tuple[int, ...]]
    content: bytes = field(repr=False)

    @property
    def has_int8(self) -> bool:
        return self.header.network.is_small_variant and bool(self.get_shapes("int8"))

    @property
    def is_int8_folded(self) -> bool:
        return "blocks.0.compress_input.weight" not in self.get_shapes("int8")

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.get_shapes("network").values()))

    def get_shapes(self, group: str) -> dict[str, tuple[int, ...]]:
        prefix = f"{group}."
        return {n.removeprefix(prefix): s for n, s in self.shapes.items() if n.startswith(prefix)}

    def load_tensors(self, group: str) -> Tensors:
        try:
            stored = load(self.content)
        except (KeyError, TypeError) as error:
            raise self.create_corruption_error("a tensor has an unsupported type") from error
        tensors = {name: stored[f"{group}.{name}"] for name in self.get_shapes(group)}
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise self.create_corruption_error("some values are not finite")
        if group == "network":  # stored in any floating-point type
            return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
        return tensors

    def create_mismatch_error(self) -> ModelError:
        return self.create_corruption_error("the tensors do not match the header's network")

    def create_corruption_error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: corrupt DBDN weights ({cause}).")


def _parse_safetensors_header(path: Path, content: bytes) -> dict[str, Any]:
    """Return the entry of each tensor, and `__metadata__`. The library reads it from paths only."""
    length = int.from_bytes(content[:8], "little")
    try:
        return msgspec.json.decode(content[8 : 8 + length], type=dict[str, dict[str, Any] | None])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _create_format_error(path) from error


def _create_format_error(path: Path) -> ModelError:
    return ModelError(f"{path}: corrupt, truncated, or not a safetensors file.")


def is_dbdn(path: Path, content: bytes) -> bool:
    return "dbdn" in (_parse_safetensors_header(path, content).get("__metadata__") or {})


def parse_weights(path: Path, content: bytes) -> Weights:
    """Validate the header and the layout of `content`. `path` is for messages."""
    if not is_dbdn(path, content):
        raise ModelError(f"{path}: contains no DBDN. Use a file from `dbdn train`.")
    entries = _parse_safetensors_header(path, content)
    description = entries.pop("__metadata__")["dbdn"]
    try:
        deserialize(content)  # type: ignore[no-untyped-call]
        version = msgspec.json.decode(description, type=_Version).format
        if version > FORMAT_VERSION:
            raise ModelError(f"{path}: weights format {version} needs a newer dbdn. Upgrade it.")
        header = msgspec.json.decode(description, type=Header)
    except SafetensorError as error:
        raise _create_format_error(path) from error
    except msgspec.DecodeError as error:
        raise ModelError(f"{path}: does not describe a usable DBDN ({error}).") from error
    shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
    return Weights(path, header, shapes, content)


def open_weights(path: Path) -> Weights:
    """Read the file once, so that later changes to it have no effect."""
    if not path.is_file():
        raise ModelError(f"{path}: no such weights file.")
    return parse_weights(path, path.read_bytes())


def save_weights(path: Path, header: Header, **groups: Tensors) -> None:
    tensors = {
        f"{group}.{name}": np.asarray(tensor, order="C")
        for group, group_tensors in groups.items()
        for name, tensor in group_tensors.items()
    }
    with open_atomic_file(path) as file:
        file.write(save(tensors, {"dbdn": msgspec.json.encode(header).decode()}))
