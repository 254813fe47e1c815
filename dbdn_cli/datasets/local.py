"""Finds the HR images in a local directory or archive."""

from pathlib import Path

from dbdn_cli.datasets.archives import unpack_archive
from dbdn_cli.datasets.ground_truth import find_generated_images, find_non_hr_images
from dbdn_cli.images.discovery import IgnoredPaths, find_images, is_image_name
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.files import get_cache_directory, get_file_fingerprint
from dbdn_cli.utils.formatting import format_count
from dbdn_cli.utils.progress import Reporter


def resolve_directory(source: Path, reporter: Reporter) -> Path:
    """Return `source` if it is a directory; unpack an archive into the cache."""
    if source.is_dir():
        return source
    if not source.is_file():
        raise DbdnError(f"{source}: no such directory or archive.")
    directory = get_cache_directory() / "unpacked" / get_file_fingerprint(source)
    unpack_archive(lambda: source, directory, reporter)
    while len(children := list(directory.iterdir())) == 1 and children[0].is_dir():
        directory = children[0]
    return directory


def _warn_about_skipped(paths: set[Path], cause: str, reporter: Reporter) -> None:
    if paths:
        others = f" and {format_count(len(paths) - 1, 'other')}" if len(paths) > 1 else ""
        reporter.warning(f"Skipped {min(paths)}{others}: {cause}.")


def find_local_images(source: Path, reporter: Reporter) -> list[Path]:
    """List the ground truth in `source`, without LR versions and dbdn's own outputs."""
    if source.is_file() and is_image_name(source):
        return [source]
    root, ignored = resolve_directory(source, reporter), IgnoredPaths()
    paths = list(find_images(root, ignored=ignored))
    generated = find_generated_images(paths)
    _warn_about_skipped({*generated, *ignored.output_directories}, "written by dbdn", reporter)
    paths = [path for path in paths if path not in generated]
    non_hr = find_non_hr_images(paths, root)
    _warn_about_skipped(non_hr, "only the HR images are ground truth", reporter)
    paths = [path for path in paths if path not in non_hr]
    if not paths:
        raise DbdnError(f"{source}: contains no images.")
    return paths
