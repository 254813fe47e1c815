"""The paper's table: a row for each method and scale, and a column for each dataset."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dbdn_cli import __version__
from dbdn_cli.benchmark import tables
from dbdn_cli.benchmark.costs import OUTPUT_HEIGHT, OUTPUT_WIDTH, Cost
from dbdn_cli.benchmark.evaluate import Evaluation
from dbdn_cli.benchmark.published import load_published_cost
from dbdn_cli.comparison.panels import format_psnr

MISSING = "–"
_HIGHER_IS_BETTER = ("PSNR", "SSIM")


@dataclass
class Value:
    text: str
    # 1 for the best of its dataset, scale and metric, 2 for the second best, and else None.
    rank: int | None = None


@dataclass
class SummaryRow:
    method: str
    source: str  # measured, resized or published
    scale: int
    cost: Cost
    # By dataset, then by metric. What a method lacks is absent.
    values: dict[str, dict[str, Value]] = field(default_factory=dict)


class Summary(NamedTuple):
    datasets: list[str]
    metrics: list[str]
    sections: list[list[SummaryRow]]  # one for each scale
    notes: list[str]

    @property
    def headers(self) -> list[str]:
        return ["Method", "Source", "Scale", "Parameters", "Multiply-adds", *self.datasets]

    def list_cells(self, row: SummaryRow) -> list[list[Value]]:
        """Return the values under each of `headers`. Those of one cell are joined by slashes."""
        parameters, multiply_adds = row.cost
        texts = [
            row.method,
            row.source,
            f"×{row.scale}",
            MISSING if parameters is None else _format_parameter_count(parameters),
            MISSING if multiply_adds is None else _format_multiply_adds(multiply_adds),
        ]
        cells = [[Value(text)] for text in texts]
        for dataset in self.datasets:
            values = row.values.get(dataset)
            metrics = self.metrics if values else self.metrics[:1]
            cells.append([(values or {}).get(metric, Value(MISSING)) for metric in metrics])
        return cells


def _format_parameter_count(count: int) -> str:
    return f"{count / 1e3:,.0f}K" if count >= 10_000 else f"{count / 1e3:.1f}K"


def _format_multiply_adds(count: int) -> str:
    return f"{count / 1e9:,.1f}G" if count >= 10**9 else f"{count / 1e9:.2g}G"


def _format_values(psnr: float, others: Mapping[str, float | None]) -> dict[str, Value]:
    values = {name.upper(): Value(f"{v:.4f}") for name, v in others.items() if v is not None}
    return {"PSNR": Value(format_psnr(psnr))} | values


def _rank_values(values: list[Value], higher_is_better: bool) -> None:
    """Rank by the printed digits, so that values that look equal get the same mark."""
    numbers = [float(value.text.replace("∞", "inf")) for value in values]
    ranks = dict(zip(sorted(set(numbers), reverse=higher_is_better), (1, 2), strict=False))
    for value, number in zip(values, numbers, strict=True):
        value.rank = ranks.get(number) if len(values) > 1 else None


def _list_notes(evaluations: list[Evaluation], metrics: list[str]) -> list[str]:
    all_scores = [scores for evaluation in evaluations for scores in evaluation.methods]
    labels_by_backend: dict[str, dict[str, None]] = defaultdict(dict)
    for scores in all_scores:
        if device := scores.details.device:
            labels_by_backend[f"{scores.details.precision} on {device}"][scores.model] = None
    notes = [
        f"Cells are {'/'.join(metrics)}. PSNR (dB) and SSIM are on luma, without the border.",
        f"Multiply-adds are for a {OUTPUT_WIDTH}×{OUTPUT_HEIGHT} output.",
        f"Measured by dbdn {__version__}.",
        *(f"In {backend}: {', '.join(labels)}." for backend, labels in labels_by_backend.items()),
    ]
    if any(evaluation.published for evaluation in evaluations):
        notes.append("Published rows are quoted from the literature, and were not measured here.")
    if any(scores.details.is_resized for scores in all_scores):
        notes.append("Resized rows come from a network that was trained for another scale.")
    return notes


def build_summary(evaluations: list[Evaluation]) -> Summary:
    rows: dict[tuple[int, str, str], SummaryRow] = {}
    datasets: dict[str, None] = {}

    def get_row(method: str, source: str, scale: int, cost: Cost) -> SummaryRow:
        return rows.setdefault((scale, method, source), SummaryRow(method, source, scale, cost))

    for evaluation in evaluations:
        scale, dataset = evaluation.scale, evaluation.dataset
        if evaluation.degradation != "bicubic":
            dataset += f" ({evaluation.degradation})"
        datasets[dataset] = None
        for result in evaluation.published:
            row = get_row(
                result.model, "published", scale, load_published_cost(result.model, scale)
            )
            row.values[dataset] = _format_values(result.psnr, {"ssim": result.ssim})
        for scores in evaluation.methods:
            label, source = tables.format_label(scores), tables.get_source(scores)
            row = get_row(label, source, scale, scores.details.cost)
            others = {"ssim": scores.ssim, **scores.perceptual}
            row.values[dataset] = _format_values(scores.psnr, others)

    metrics = ["PSNR", "SSIM", *map(str.upper, evaluations[0].methods[0].perceptual)]
    sections = []
    for scale in sorted({evaluation.scale for evaluation in evaluations}):
        section = [row for row in rows.values() if row.scale == scale]
        sections.append(sorted(section, key=lambda row: row.source != "published"))
        for dataset in datasets:
            cells = [row.values.get(dataset, {}) for row in section]
            for metric in metrics:
                values = [cell[metric] for cell in cells if metric in cell]
                _rank_values(values, metric in _HIGHER_IS_BETTER)
    return Summary(list(datasets), metrics, sections, _list_notes(evaluations, metrics))
