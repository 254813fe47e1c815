"""One self-contained HTML page with the tables, and a viewer for each crop."""

from pathlib import Path

from dbdn_cli.benchmark import tables
from dbdn_cli.benchmark.evaluate import Evaluation
from dbdn_cli.benchmark.summary import build_summary
from dbdn_cli.comparison.pages import render_page
from dbdn_cli.comparison.panels import (
    GROUND_TRUTH_LABEL,
    Panel,
    create_display_image,
    format_scores,
)
from dbdn_cli.utils.files import open_atomic_file


def _build_panels(evaluation: Evaluation, index: int) -> list[Panel]:
    crops = evaluation.crops[index]
    panels = [Panel(GROUND_TRUTH_LABEL, create_display_image(crops.hr), "PSNR/SSIM of the image")]
    others = [scores for scores in evaluation.methods if scores is not evaluation.bicubic]
    for scores in (evaluation.bicubic, *others):
        label = tables.format_label(scores) + (" (resized)" if scores.details.is_resized else "")
        caption = format_scores(scores.images[index].psnr, scores.images[index].ssim)
        panels.append(Panel(label, create_display_image(crops.sr[scores.model]), caption))
    return panels


def write_report(path: Path, evaluations: list[Evaluation], overwrite: bool) -> None:
    page = render_page(
        Path(__file__).with_name("report.html"),
        evaluations=evaluations,
        summary=build_summary(evaluations),
        tables=tables,
        build_panels=_build_panels,
    )
    with open_atomic_file(path, overwrite) as file:
        file.write(page)
