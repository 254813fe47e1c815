"""What `batch` prints at its end, and what a dry run prints."""

from collections import Counter
from typing import TYPE_CHECKING

from dbdn_cli.utils.formatting import format_count, format_duration

if TYPE_CHECKING:
    from dbdn_cli.batch.results import JobResult
    from dbdn_cli.images.discovery import IgnoredPaths

_MAX_LISTED_NAMES = 3


def format_planned_job(result: JobResult, name: object) -> str:
    assert result.preview and result.output_path
    preview = result.preview
    parts = ["×".join(map(str, preview.input_size))]
    if preview.is_copy:
        parts.append("copied")
    else:
        parts[0] += " → " + "×".join(map(str, preview.output_size))
    if preview.frame_count > 1:
        parts.append(format_count(preview.frame_count, preview.unit))
    if result.output_path.name != result.input_path.name:
        parts.append(f"as {result.output_path.name}")
    return f"{name}: {', '.join(parts)}, {format_duration(result.seconds)}"


def format_summary(results: list[JobResult], seconds: float | None) -> str:
    """`seconds` is None for a dry run."""
    counts = Counter(result.status for result in results)
    skipped = f"{counts['skipped']:,} skipped" + (" (up to date)" if counts["skipped"] else "")
    failed = f"{counts['failed']:,} {'would fail' if seconds is None else 'failed'}"
    if outdated_count := sum(result.is_outdated for result in results):
        failed += f" ({outdated_count:,} out of date)"
    if seconds is None:
        estimate = format_duration(_sum_estimates(results))
        return f"{counts['planned']:,} to do, {skipped}, {failed}. Estimated time: {estimate}."
    return f"{counts['done']:,} done, {skipped}, {failed}, in {format_duration(seconds)}."


def format_estimate_json(results: list[JobResult], dry_run: bool) -> dict[str, float]:
    return {"estimated_seconds": round(_sum_estimates(results), 3)} if dry_run else {}


def _sum_estimates(results: list[JobResult]) -> float:
    return sum(result.seconds for result in results if result.status == "planned")


def describe_ignored_paths(ignored: IgnoredPaths) -> list[str]:
    lines = []
    for paths, singular, plural, hint in (
        (ignored.files, "file of another type", "files of other types", ""),
        (ignored.subdirectories, "subdirectory", "subdirectories", " Add -r to include them."),
        (ignored.output_directories, "output directory", "output directories", ""),
    ):
        if paths:
            names = ", ".join(path.name for path in paths[:_MAX_LISTED_NAMES])
            names += " and others" if len(paths) > _MAX_LISTED_NAMES else ""
            noun = singular if len(paths) == 1 else plural
            lines.append(f"Ignored {len(paths):,} {noun}: {names}.{hint}")
    return lines
