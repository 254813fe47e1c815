"""The public training sets."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dbdn_cli.datasets.archives import unpack_archive
from dbdn_cli.datasets.local import find_local_images
from dbdn_cli.images.discovery import find_images
from dbdn_cli.images.read import open_image
from dbdn_cli.utils.download import DownloadError, RemoteFile, download_file
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.utils.files import get_cache_directory
from dbdn_cli.utils.progress import Reporter

# Approximate size of a 2K image, as PNG and decoded, for disk space estimates.
_PNG_BYTES = 4_400_000
_DECODED_BYTES = 8_500_000


@dataclass(frozen=True)
class TrainingSet:
    name: str
    remote: RemoteFile
    image_count: int
    license_terms: str = ""

    @property
    def directory(self) -> Path:
        return get_cache_directory() / "datasets" / self.name

    def download_images(self, reporter: Reporter) -> list[Path]:
        archive = self.directory.with_suffix(".zip")

        def download_archive() -> Path:
            reporter.info(f"Downloading {self.name}. {self.license_terms}".strip())
            return download_file(self.remote, archive, reporter)

        def check_image_count(directory: Path) -> None:
            if (image_count := len(list(find_images(directory)))) != self.image_count:
                raise DownloadError(
                    self.remote.url, f"it contains {image_count} images, not {self.image_count}"
                )

        try:
            unpack_archive(download_archive, self.directory, reporter, check_image_count)
        except DbdnError as error:
            if archive.exists() and not self.remote.sha256:
                archive.unlink()  # without a checksum it may be corrupt, so do not reuse it
            raise DbdnError(
                t"{error}\nIf you have {self.name}, pass its path with {Parameter('data')}."
            ) from error
        archive.unlink(missing_ok=True)
        return list(find_images(self.directory))


_DIV2K_URL = "https://data.vision.ee.ethz.ch/cvl/DIV2K"
_DIV2K_LICENSE_TERMS = "It is licensed for academic research only."
TRAINING_SETS = {
    "div2k": TrainingSet(
        "DIV2K",
        RemoteFile(
            f"{_DIV2K_URL}/DIV2K_train_HR.zip",
            3_530_603_713,
            "9d0b9c463f6e35b6c62cc6a930ee2224f670b34c1df841a57670f9acf0f6c335",
        ),
        800,
        _DIV2K_LICENSE_TERMS,
    ),
    "div2k-valid": TrainingSet(
        "DIV2K-valid",
        RemoteFile(
            f"{_DIV2K_URL}/DIV2K_valid_HR.zip",
            448_993_893,
            "20dd31fd84d777bc1cf5d6b7654a3f569c0aec74458ae094122ad1d0489900fc",
        ),
        100,
        _DIV2K_LICENSE_TERMS,
    ),
    "flickr2k": TrainingSet(
        "Flickr2K",
        RemoteFile(
            "https://huggingface.co/datasets/yangtao9009/Flickr2K/resolve/main/Flickr2K.zip"
        ),
        2650,
    ),
}


def check_source(source: str) -> None:
    if source.lower() not in TRAINING_SETS and not Path(source).exists():
        raise DbdnError(f"{source}: no such directory or archive, and neither DIV2K nor Flickr2K.")


def get_validation_sources(data: list[str], val: list[str]) -> list[str]:
    """Replace DIV2K with its validation set. If the result is empty, the caller splits `data`."""
    sources = val or [source for source in data if source.lower() == "div2k"]
    return ["DIV2K-valid" if source.lower() == "div2k" else source for source in sources]


def find_training_images(source: str, reporter: Reporter) -> list[Path]:
    if training_set := TRAINING_SETS.get(source.lower()):
        return training_set.download_images(reporter)
    return find_local_images(Path(source), reporter)


def estimate_required_bytes(data: list[str], val: list[str]) -> tuple[int, int]:
    """Estimate the bytes left to download, and the total bytes on disk after decoding."""
    download_bytes = disk_bytes = 0
    for source in {*data, *get_validation_sources(data, val)}:
        if training_set := TRAINING_SETS.get(source.lower()):
            size = training_set.remote.size or training_set.image_count * _PNG_BYTES
            if not training_set.directory.exists():
                download_bytes += size
            disk_bytes += size + training_set.image_count * _DECODED_BYTES
        elif (path := Path(source)).is_dir():
            for image_path in find_images(path):
                with suppress(DbdnError):
                    disk_bytes += 3 * open_image(image_path).pixel_count
        else:
            disk_bytes += path.stat().st_size * (1 + _DECODED_BYTES // _PNG_BYTES)
    return download_bytes, disk_bytes
