"""Formats evaluations as table rows and as JSON."""

import math
from typing import Any

from dbdn_cli import __version__
from dbdn_cli.benchmark.costs import OUTPUT_HEIGHT, OUTPUT_WIDTH
from dbdn_cli.benchmark.evaluate import Evaluation, MethodScores, Score
from dbdn_cli.benchmark.published import PublishedResult
from dbdn_cli.utils.formatting import format_count

type Row = tuple[str, ...]


def list_columns(evaluation: Evaluation) -> Row:
    perceptual_names = map(str.upper, evaluation.methods[0].perceptual)
    return "Method", "Source", "PSNR (dB)", "SSIM", *perceptual_names, "Over bicubic"


def format_title(evaluation: Evaluation) -> str:
    image_count = format_count(len(evaluation.bicubic.images), "image")
    setting = f"{evaluation.dataset} ×{evaluation.scale}, {evaluation.degradation} inputs"
    return f"{setting}, {image_count}"


def format_label(scores: MethodScores) -> str:
    return f"{scores.model} (self-ensemble)" if scores.details.is_ensemble else scores.model


def get_source(scores: MethodScores) -> str:
    return "resized" if scores.details.is_resized else "measured"


def build_sections(evaluation: Evaluation) -> list[list[Row]]:
    """Return the measured rows, then the published rows."""

    def format_row(scores: MethodScores | PublishedResult) -> Row:
        gain = scores.psnr - evaluation.bicubic.psnr
        gain_text = f"{gain:+.2f}" if math.isfinite(gain) and scores.model != "bicubic" else ""
        ssim_text = "" if scores.ssim is None else f"{scores.ssim:.4f}"
        label, source = scores.model, "published"
        perceptual_texts = [""] * len(evaluation.methods[0].perceptual)
        if isinstance(scores, MethodScores):
            label, source = format_label(scores), get_source(scores)
            perceptual_texts = [f"{value:.4f}" for value in scores.perceptual.values()]
        return label, source, f"{scores.psnr:.2f}", ssim_text, *perceptual_texts, gain_text

    return [
        [format_row(scores) for scores in evaluation.methods],
        [format_row(scores) for scores in evaluation.published],
    ]


def _encode_metrics(scores: MethodScores | Score) -> dict[str, float | None]:
    psnr = scores.psnr if math.isfinite(scores.psnr) else None  # JSON has no infinity
    return {"psnr": psnr, "ssim": scores.ssim, **scores.perceptual}


def _encode_scores(scores: MethodScores, evaluation: Evaluation) -> dict[str, Any]:
    return {
        "model": scores.model,
        "degradation": evaluation.degradation,
        "ensemble": scores.details.is_ensemble,
        "resized": scores.details.is_resized,
        "device": scores.details.device,
        "precision": scores.details.precision,
        **scores.details.cost._asdict(),
        **_encode_metrics(scores),
        "images": [{"name": image.name, **_encode_metrics(image)} for image in scores.images],
    }


def build_json(evaluations: list[Evaluation]) -> dict[str, Any]:
    results, published = [], []
    for evaluation in evaluations:
        setting = {"dataset": evaluation.dataset, "scale": evaluation.scale}
        results += [setting | _encode_scores(scores, evaluation) for scores in evaluation.methods]
        published += [setting | result._asdict() for result in evaluation.published]
    return {
        "version": __version__,
        "multiply_adds_output_size": [OUTPUT_WIDTH, OUTPUT_HEIGHT],
        "results": results,
        "published": published,
    }
