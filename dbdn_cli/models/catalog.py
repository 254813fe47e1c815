"""Resolves a model's name, path or URL to its networks."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

import msgspec

import dbdn_weights
from dbdn_cli.models.dbdn import loader as dbdn_loader
from dbdn_cli.models.dbdn.weights import Weights, parse_weights
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.models.downloads import RemoteModel, is_url, parse_model_url
from dbdn_cli.models.external import EXTERNAL_MODELS
from dbdn_cli.models.network_file import NetworkFile, read_network_file
from dbdn_cli.models.spandrel.extra import require_spandrel
from dbdn_cli.utils.cache import get_mirror_url
from dbdn_cli.utils.errors import DbdnError, ModelError, UsageError
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter

BUNDLED_DIRECTORY = Path(dbdn_weights.__file__).parent


class ModelFile(msgspec.Struct, frozen=True):
    size: int
    sha256: str
    # Luma PSNR on Set5 with bicubic inputs, as `dbdn benchmark` measures it.
    set5_psnr: float
    url: str | None = None


class NamedModel(msgspec.Struct, frozen=True):
    purpose: str
    scales: dict[int, ModelFile]


class _Index(msgspec.Struct):
    models: dict[str, NamedModel]


@cache
def load_catalog() -> dict[str, NamedModel]:
    """Return the named DBDNs."""
    return msgspec.json.decode((BUNDLED_DIRECTORY / "index.json").read_bytes(), type=_Index).models


def list_model_names() -> list[str]:
    return [*load_catalog(), *EXTERNAL_MODELS]


def locate_external_file(name: str) -> RemoteModel:
    model = EXTERNAL_MODELS[name]
    remote = RemoteModel(model.url, model.size, model.sha256)
    return replace(remote, mirror_url=get_mirror_url(remote.file_name))


def _locate_named_files(name: str) -> dict[int, Path | RemoteModel]:
    """Return the bundled or remote file of each scale of a named model."""
    if model := EXTERNAL_MODELS.get(name):
        return {model.scale: locate_external_file(name)}
    locations: dict[int, Path | RemoteModel] = {}
    for scale, entry in sorted(load_catalog()[name].scales.items()):
        path = BUNDLED_DIRECTORY / f"{name}_x{scale}.safetensors"
        url = get_mirror_url(path.name) or entry.url
        is_remote = url and not path.exists()
        locations[scale] = RemoteModel(url or "", entry.size, entry.sha256) if is_remote else path
    return locations


def _create_descriptor(file: NetworkFile, reporter: Reporter) -> ModelDescriptor:
    if file.format == "dbdn":
        return dbdn_loader.create_descriptor(parse_weights(file.path, file.content), reporter)
    if file.format == "onnx":
        from dbdn_cli.models.onnx import loader as onnx_loader

        with reporter.track_step("Loading the model"):
            return onnx_loader.create_descriptor(file.path, file.content)
    from dbdn_cli.models.spandrel import loader as spandrel_loader

    return spandrel_loader.create_descriptor(file, reporter)


def _validate_download(path: Path) -> None:
    file = read_network_file(path, allow_external_data=False)
    if file.format == "onnx":
        _create_descriptor(file, SILENT_REPORTER)
    else:
        from dbdn_cli.models.torch_module import load_torch_module

        load_torch_module(file, "cpu")


class Model:
    """A catalog name, a path or a URL, resolved to one network for each of `scales`.

    Each file is read once: a path or URL here, and a name's on first use. A pickled model
    contains the files that were read, and no reporter.
    """

    def __init__(
        self, name: str, reporter: Reporter = SILENT_REPORTER, offline: bool = False
    ) -> None:
        self.name, self._reporter, self._offline = name, reporter, offline
        self._files: dict[int, NetworkFile] = {}
        self._descriptors: dict[int, ModelDescriptor] = {}
        # By process id: a fork inherits a held lock without the thread that releases it.
        self._locks: dict[int, RLock] = {}
        self.is_named = name in list_model_names()
        if self.is_named:
            self.scales = list(_locate_named_files(name))
            self.is_dbdn = name not in EXTERNAL_MODELS
            return
        location: Path | RemoteModel
        if is_url(name):
            location = parse_model_url(name)
            self.name = location.file_name
        elif (location := Path(name)).is_dir():
            location /= "model.safetensors"
        elif not location.exists() and not location.suffix and len(location.parts) <= 1:
            names = ", ".join(list_model_names())
            raise UsageError(
                f"No model is named {name!r}. Choose {names}, a file or a URL; "
                "for a plain resize, nearest, bicubic or lanczos."
            )
        file = self._read_file(location)
        descriptor = _create_descriptor(file, reporter)
        self.scales, self.is_dbdn = [descriptor.scale], file.format == "dbdn"
        self._files[descriptor.scale], self._descriptors[descriptor.scale] = file, descriptor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reporter": SILENT_REPORTER, "_descriptors": {}, "_locks": {}}

    @property
    def _lock(self) -> RLock:
        return self._locks.setdefault(os.getpid(), RLock())

    @property
    def default_scale(self) -> int:
        """The scale to use if the user gives no scale or size."""
        return 2 if self.is_dbdn else self.scales[0]

    def _read_file(self, location: Path | RemoteModel) -> NetworkFile:
        if isinstance(location, Path):
            return read_network_file(location)
        if not location.is_cached():
            if self._offline:
                raise DbdnError("That model is not cached. Run `dbdn models download` on it first.")
            # A named file has a published checksum, which is its validation.
            location.download(self._reporter, None if self.is_named else _validate_download)
        return read_network_file(location.cache_path, allow_external_data=False)

    def get_file(self, scale: int) -> NetworkFile:
        """Return the file for one of `scales`, downloading it if necessary."""
        with self._lock:
            if scale not in self._files:
                self._files[scale] = self._read_file(_locate_named_files(self.name)[scale])
            return self._files[scale]

    def get_path(self, scale: int) -> Path:
        return self.get_file(scale).path

    def get_sha256(self, scale: int) -> str:
        return self.get_file(scale).sha256

    def get_descriptor(self, scale: int) -> ModelDescriptor:
        with self._lock:
            if scale not in self._descriptors:
                if self.name in EXTERNAL_MODELS and self.is_named:
                    require_spandrel(self.name)  # before the download
                self._descriptors[scale] = _create_descriptor(self.get_file(scale), self._reporter)
            return self._descriptors[scale]

    def get_weights(self, scale: int) -> Weights:
        """Raises ModelError unless the model is a DBDN."""
        if not self.is_dbdn:
            raise ModelError(f"{self.name}: contains no DBDN. Use a file from `dbdn train`.")
        file = self.get_file(scale)
        return parse_weights(file.path, file.content)

    def get_nearest_weights(self, scale: int) -> Weights:
        return self.get_weights(min(self.scales, key=lambda native: abs(native - scale)))


def _get_status(locations: list[Path | RemoteModel]) -> str:
    paths = [item if isinstance(item, Path) else item.cache_path for item in locations]
    if not all(path.exists() for path in paths):
        return "remote"
    return "bundled" if paths == locations else "cached"


def list_models() -> list[dict[str, Any]]:
    """Describe each named model. The keys are part of the released JSON output."""
    details: dict[str, dict[str, Any]] = {}
    for name, model in load_catalog().items():
        details[name] = {
            "purpose": model.purpose,
            "bytes": sum(file.size for file in model.scales.values()),
            "set5_psnr": {scale: file.set5_psnr for scale, file in model.scales.items()},
            "author": "dbdn",
            "license": None,
            "requires": None,
        }
    for name, external in EXTERNAL_MODELS.items():
        details[name] = {
            "purpose": external.purpose,
            "bytes": external.size,
            "set5_psnr": {},
            "author": external.author,
            "license": external.license,
            "requires": external.required_extra,
        }
    listing = []
    for name, entry in details.items():
        locations = _locate_named_files(name)
        status = _get_status(list(locations.values()))
        listing.append({"name": name, "scales": list(locations), "status": status, **entry})
    return listing
