"""Checkpoints: weights files that also contain the optimizer state and the run state."""

import json
from pathlib import Path
from typing import Any

import msgspec
import torch

from dbdn_cli.models.dbdn.serialization import get_network_tensors
from dbdn_cli.models.dbdn.weights import Header, Tensors, save_weights
from dbdn_train.state import RunState
from dbdn_train.trainer import Trainer


def save_checkpoint(path: Path, state: RunState, trainer: Trainer) -> None:
    tensors: Tensors = {}

    def extract_tensor(tensor: torch.Tensor) -> dict[str, Any]:
        name = str(len(tensors))
        tensors[name] = tensor.cpu().numpy()
        # The memory layout affects how matrix products round, so exact resumption needs it.
        return {"tensor": name, "by_columns": tensor.dim() == 2 and not tensor.is_contiguous()}

    state.optimizer, state.loss_scaler = trainer.optimizer.state_dict(), trainer.scaler.state_dict()
    provenance = {"checkpoint": msgspec.to_builtins(state, enc_hook=extract_tensor)}
    header = Header(trainer.network.config, trainer.network.scale, provenance)
    save_weights(path, header, network=get_network_tensors(trainer.network), optimizer=tensors)


def restore_optimizer(trainer: Trainer, state: RunState, tensors: Tensors) -> None:
    def decode_object(value: dict[str, Any]) -> Any:
        if "tensor" in value:
            tensor = torch.tensor(tensors[value["tensor"]])
            return tensor.T.contiguous().T if value.get("by_columns") else tensor
        return {int(key) if key.isdigit() else key: item for key, item in value.items()}

    state_dict = json.loads(json.dumps(state.optimizer), object_hook=decode_object)
    trainer.optimizer.load_state_dict(state_dict)
    if state.loss_scaler:
        trainer.scaler.load_state_dict(state.loss_scaler)
