"""Published results of the methods that the DBDN paper compares with."""

import csv
from pathlib import Path
from typing import NamedTuple

from dbdn_cli.benchmark.costs import Cost


class PublishedResult(NamedTuple):
    model: str
    psnr: float
    ssim: float | None
    source: str


def _read_rows(name: str) -> list[dict[str, str]]:
    with Path(__file__).with_name(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_published_results(dataset: str, scale: int) -> list[PublishedResult]:
    results = []
    for row in _read_rows("published.csv"):
        if row["dataset"] == dataset and int(row["scale"]) == scale:
            ssim = float(row["ssim"]) if row["ssim"] else None
            results.append(PublishedResult(row["method"], float(row["psnr"]), ssim, row["source"]))
    return results


def load_published_cost(model: str, scale: int) -> Cost:
    for row in _read_rows("published_costs.csv"):
        if row["method"] == model and str(scale) in row["scales"]:
            return Cost(int(float(row["parameters"])), int(float(row["multiply_adds"])))
    return Cost()
