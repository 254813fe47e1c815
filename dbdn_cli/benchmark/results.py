"""Finds another tool's output images for each dataset and scale."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import NamedTuple

from dbdn_cli.benchmark.evaluate import PAIRED
from dbdn_cli.benchmark.methods import Predictor, Sample
from dbdn_cli.comparison.methods import convert_channels, parse_sources
from dbdn_cli.datasets.local import resolve_directory
from dbdn_cli.datasets.testsets import CANONICAL_NAMES, Dataset
from dbdn_cli.degradations.presets import DEGRADATIONS
from dbdn_cli.images.discovery import find_images
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.progress import Reporter

# x4, X4, SRF_4 and 4x, but not pix2pix, waifu2x, x4plus or 1920x1080.
_SCALE_MARKER = re.compile(
    r"(?:[xX]|(?i:srf_))([2-8])(?![\da-z])|(?<![\da-zA-Z])([2-8])[xX](?![\da-z])"
)
# As `--save` names it.
_DEGRADATION_DIRECTORY = re.compile(rf"x\d-({'|'.join([*DEGRADATIONS, PAIRED])})")


class _ResultFile(NamedTuple):
    path: Path
    # The `--results` path and the directories below it, innermost first.
    directory_names: list[str]


def _normalize_stem(path: PurePath) -> str:
    """Return the stem without SelfExSR's affixes: img_001_SRF_4_HR becomes img001."""
    name = re.sub(r"^img_(?=\d)", "img", path.stem, flags=re.IGNORECASE)
    return re.sub(r"_srf_\d(_hr)?", "", name, flags=re.IGNORECASE)


def _list_candidate_names(sr_path: Path) -> list[str]:
    """Return the HR names that may match, longest first: babyx4_out, babyx4, baby."""
    name = _normalize_stem(sr_path).lower()
    offsets = [match.start() for match in re.finditer(r"[-_. (]|x\d", name) if match.start()]
    return [name, *(name[:offset] for offset in reversed(offsets))]


def _find_stated_scales(texts: list[str]) -> set[int]:
    """Return the scales in the first of `texts` that states any."""
    for text in texts:
        if matches := _SCALE_MARKER.findall(text):
            return {int(prefixed or suffixed) for prefixed, suffixed in matches}
    return set()


def _find_stated_dataset(texts: list[str], labels: Collection[str]) -> str | None:
    """Return the label of the dataset that the first of `texts` names, if any does."""
    labels_by_name = CANONICAL_NAMES | {label.lower(): label for label in labels}
    for text in texts:
        for name in sorted(labels_by_name, key=len, reverse=True):
            if re.search(rf"(?<![a-z\d]){re.escape(name)}(?!(?!x\d)[a-z\d])", text.lower()):
                return labels_by_name[name]
    return None


def _read_result(path: Path, sample: Sample) -> Pixels:
    sr = read_opaque_pixels(path)
    height, width, channel_count = sample.hr.shape
    if sr.shape[:2] not in ((height, width), sample.original_size):
        raise DbdnError(
            f"{path}: is {sr.shape[1]}×{sr.shape[0]}, but a ×{sample.scale} result "
            f"for {sample.path.name} is {width}×{height}."
        )
    return convert_channels(sr[:height, :width], channel_count)


class PrecomputedResults:
    """One `--results` argument. Results have the same size at every scale, so paths must tell."""

    def __init__(
        self, argument: str, dataset_labels: list[str], scale_count: int, reporter: Reporter
    ) -> None:
        label, sources = parse_sources("results", argument)
        self.label = label or f"{','.join(str(Path(source)) for source in sources)} (results)"
        self._parameter = Parameter("results", argument)
        self._dataset_labels, self._scale_count = dataset_labels, scale_count
        self._files: list[_ResultFile] = []
        self._labels_by_path: dict[Path, str] = {}  # the dataset that each file was paired with
        for source in map(Path, sources):
            root = resolve_directory(source, reporter)
            # An archive's root may be a directory inside it.
            outer_names = [root.name, *reversed(source.parts[-2:])]
            for path in find_images(root, include_outputs=True):
                if not path.stem.endswith("_compare"):
                    inner_names = reversed(path.relative_to(root).parent.parts)
                    self._files.append(_ResultFile(path, [*inner_names, *outer_names]))

    def _rank_file(
        self, file: _ResultFile, hr_name: str, dataset: Dataset, scale: int, degradation: str
    ) -> tuple[bool, ...] | None:
        """Return None if the path states another setting. More specific paths rank higher."""
        suffix = _normalize_stem(file.path)[len(hr_name) :]
        selfexsr_marker = "".join(re.findall(r"(?i)_srf_\d", file.path.stem))
        texts = [suffix + selfexsr_marker, *file.directory_names]
        scales = _find_stated_scales(texts)
        label = _find_stated_dataset(texts, self._dataset_labels)
        # An incomplete copy of a standard set has another label than its results state.
        is_other_dataset = label not in (None, dataset.label) and (
            dataset.is_standard or label in self._dataset_labels
        )
        if is_other_dataset or (scales and scale not in scales):
            return None
        if len(scales) != 1 and self._scale_count > 1:
            raise DbdnError(
                t"{file.path}: its path does not state one scale. Put results in directories "
                t"such as x2 and x4, or give exactly one {Parameter('scale')}."
            )
        match = _DEGRADATION_DIRECTORY.fullmatch(file.directory_names[0])
        if match and match[1] != degradation:
            return None
        return label == dataset.label, bool(scales), bool(match)

    def create_predictor(self, dataset: Dataset, scale: int, degradation: str) -> Predictor | None:
        """Pair each HR image with exactly one file. Return None if no image has any."""
        hr_by_name: dict[str, Path] = {}
        for path in dataset.paths:
            first = hr_by_name.setdefault(_normalize_stem(path).lower(), path)
            if first != path:
                raise DbdnError(t"{Parameter('results')}: {first} and {path} have the same name.")
        candidates: dict[str, list[tuple[tuple[bool, ...], Path]]] = defaultdict(list)
        for file in self._files:
            name = next((n for n in _list_candidate_names(file.path) if n in hr_by_name), None)
            if name and (rank := self._rank_file(file, name, dataset, scale, degradation)):
                candidates[name].append((rank, file.path))
        if not candidates:
            return None
        sr_paths = {}
        for name, hr_path in hr_by_name.items():
            if name not in candidates:
                raise DbdnError(
                    t"{self._parameter}: no result for {hr_path.name} of {dataset.label} "
                    t"at ×{scale}. Name it {hr_path.stem}*."
                )
            max_rank = max(rank for rank, _ in candidates[name])
            first, *others = (path for rank, path in candidates[name] if rank == max_rank)
            if others:
                raise DbdnError(
                    f"{first} and {others[0]} could both be the result for {hr_path.name}."
                )
            if (
                other_label := self._labels_by_path.setdefault(first, dataset.label)
            ) != dataset.label:
                raise DbdnError(
                    f"{first}: its path does not state its dataset. Put results in directories "
                    f"named {other_label} and {dataset.label}."
                )
            sr_paths[hr_path] = first
        return Predictor(lambda sample: _read_result(sr_paths[sample.path], sample))

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self._files]

    def create_empty_error(self, dataset: Dataset, scale: int) -> DbdnError:
        return DbdnError(
            t"{self._parameter}: no result for {dataset.paths[0].name} of {dataset.label} at "
            t"×{scale}. Name it {dataset.paths[0].stem}*, with no other scale or set in its path."
        )
