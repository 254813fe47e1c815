"""Describes the validation history. A fine-tuned model is compared with its initial weights,
since its gain over bicubic was mostly there before the run."""

from typing import Any

from dbdn_train.history import LogRecord


def format_luma_gain(history: list[LogRecord], is_fine_tuning: bool) -> str:
    last = history[-1]
    text = f"{last.psnr:.2f} dB at step {last.step:,}"
    if is_fine_tuning:
        return f"{text} ({last.psnr - history[0].psnr:+.2f} since the start)"
    return f"{text} ({last.psnr - last.bicubic_psnr:+.2f} over bicubic)"


def format_result(history: list[LogRecord], is_fine_tuning: bool) -> str:
    first, last = history[0], history[-1]
    lines = [f"Validation after {last.step:,} steps:"]
    for label, unit, final, initial, bicubic in (
        ("Luma PSNR", " dB", last.psnr, first.psnr, last.bicubic_psnr),
        ("Chroma PSNR", " dB", last.chroma_psnr, first.chroma_psnr, last.bicubic_chroma_psnr),
        ("Loss", "", last.validation_loss, first.validation_loss, None),
    ):
        if final is None:
            continue
        line = f"  {label:12}{final:.{2 if unit else 3}f}{unit}"
        if is_fine_tuning and initial is not None:
            line += f", {final - initial:+.3f} over the initial weights"
        elif bicubic is not None and not is_fine_tuning:
            line += f", {final - bicubic:+.2f} over bicubic"
        lines.append(line)
    return "\n".join(lines)


def has_regressed(history: list[LogRecord]) -> bool:
    initial, final = history[0].validation_loss, history[-1].validation_loss
    return initial is not None and final is not None and final > initial


def summarize_history(history: list[LogRecord]) -> dict[str, Any]:
    """Return the scores under the keys of `dbdn train --json` and of a model's provenance."""
    summary = {
        "steps": history[-1].step,
        "validation_bicubic_psnr": history[-1].bicubic_psnr,
        "validation_bicubic_chroma_psnr": history[-1].bicubic_chroma_psnr,
    }
    for prefix, record in (("validation", history[-1]), ("initial_validation", history[0])):
        summary[f"{prefix}_psnr"] = record.psnr
        summary[f"{prefix}_chroma_psnr"] = record.chroma_psnr
        summary[f"{prefix}_loss"] = record.validation_loss
    return summary
