"""The state of a run that a checkpoint stores beside its tensors, readable without torch."""

from typing import Any

import msgspec

from dbdn_cli.models.dbdn.weights import Weights
from dbdn_cli.utils.errors import DbdnError
from dbdn_train.history import LogRecord

FORMAT_VERSION = 1
CHECKPOINT_NAME, MODEL_NAME = "checkpoint.safetensors", "model.safetensors"


class RunState(msgspec.Struct):
    # The resolved values that determine the result. A resumed run is configured from these.
    settings: dict[str, Any]
    # What the user specified, which a resumed run must repeat. Empty up to 0.3.0.
    arguments: dict[str, Any] = {}
    step: int = 0
    seconds: float = 0
    history: list[LogRecord] = []
    # The optimizer's state dict. The file replaces each tensor with {"tensor": its name, ...}.
    optimizer: dict[str, Any] = {}
    loss_scaler: dict[str, Any] = {}
    format: int = FORMAT_VERSION


def read_state(checkpoint: Weights) -> RunState:
    stored = checkpoint.header.provenance.get("checkpoint")
    if isinstance(stored, dict) and stored.get("format") != FORMAT_VERSION:
        raise DbdnError(f"{checkpoint.path}: this checkpoint needs a newer dbdn. Upgrade it.")
    try:
        return msgspec.convert(stored, RunState)
    except msgspec.ValidationError as error:
        raise checkpoint.create_corruption_error(f"invalid run state: {error}") from error
