"""Writes the summary as Markdown, CSV or LaTeX."""

import csv
import io
import re
from pathlib import Path

from dbdn_cli.benchmark.costs import OUTPUT_HEIGHT, OUTPUT_WIDTH
from dbdn_cli.benchmark.evaluate import Evaluation
from dbdn_cli.benchmark.latex import format_latex, has_unsupported_characters
from dbdn_cli.benchmark.summary import Summary, Value, build_summary
from dbdn_cli.utils.files import open_atomic_file
from dbdn_cli.utils.formatting import escape_unprintable
from dbdn_cli.utils.progress import Reporter

_RANK_NAMES = {1: "best", 2: "second best", None: ""}
_RANK_DELIMITERS = {1: "**", 2: "*", None: ""}


def _format_markdown_value(value: Value) -> str:
    text = re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)", r"\\\g<0>", escape_unprintable(value.text))
    delimiter = _RANK_DELIMITERS[value.rank]
    return f"{delimiter}{text}{delimiter}"


def format_markdown(summary: Summary) -> str:
    rows = [[[Value(text)] for text in summary.headers]]
    rows += [summary.list_cells(row) for section in summary.sections for row in section]
    texts = [["/".join(map(_format_markdown_value, cell)) for cell in row] for row in rows]
    texts.insert(1, ["---"] * 2 + ["---:"] * (len(summary.headers) - 2))
    legend = "The **best** and the *second best* of each scale are marked."
    notes = [_format_markdown_value(Value(note)) for note in summary.notes]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in texts), "", legend, *notes, ""])


def _escape_spreadsheet_text(text: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    text = escape_unprintable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_csv(summary: Summary) -> str:
    """Each metric has a numeric column, and one for its mark."""
    columns = [(dataset, metric) for dataset in summary.datasets for metric in summary.metrics]
    names = [_escape_spreadsheet_text(f"{dataset} {metric}") for dataset, metric in columns]
    text = io.StringIO()
    writer = csv.writer(text)
    *headers, multiply_adds = summary.headers[: -len(summary.datasets)]
    headers.append(f"{multiply_adds} ({OUTPUT_WIDTH}x{OUTPUT_HEIGHT} output)")
    writer.writerow([*headers, *names, *(f"{name} rank" for name in names)])
    for row in (row for section in summary.sections for row in section):
        values = [row.values.get(dataset, {}).get(metric, Value("")) for dataset, metric in columns]
        scores = [value.text.replace("∞", "inf") for value in values]
        ranks = [_RANK_NAMES[value.rank] for value in values]
        method = _escape_spreadsheet_text(row.method)
        writer.writerow([method, row.source, row.scale, *row.cost, *scores, *ranks])
    return text.getvalue()


TABLE_FORMATS = {".md": format_markdown, ".csv": format_csv, ".tex": format_latex}


def write_table(
    path: Path, evaluations: list[Evaluation], overwrite: bool, reporter: Reporter
) -> None:
    format_table = TABLE_FORMATS[path.suffix.lower()]
    text = format_table(build_summary(evaluations))
    if format_table is format_latex and has_unsupported_characters(text):
        reporter.warning(f"{path}: characters that LaTeX's font lacks will print as code points.")
    with open_atomic_file(path, overwrite) as file:
        file.write(text.encode())
