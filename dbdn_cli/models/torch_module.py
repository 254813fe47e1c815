"""Loads a model's file as a torch module, whatever its architecture."""

from typing import NamedTuple

import torch
from torch import nn

from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_cli.models.dbdn.weights import parse_weights
from dbdn_cli.models.network_file import NetworkFile
from dbdn_cli.models.spandrel.extra import require_spandrel
from dbdn_cli.utils.errors import ModelError


class LoadedModule(NamedTuple):
    # Upscales float batches (N, `channel_count`, H, W) with values from 0 to 1.
    module: nn.Module
    scale: int
    channel_count: int


def load_torch_module(file: NetworkFile, device: str | torch.device) -> LoadedModule:
    if file.format == "onnx":
        raise ModelError(f"{file.path}: torch cannot run ONNX. Use a .pth or .safetensors file.")
    if file.format == "dbdn":
        dbdn = load_network(parse_weights(file.path, file.content))
        return LoadedModule(dbdn.to(device), dbdn.scale, 3)
    require_spandrel(file.path)
    from dbdn_cli.models.spandrel.network import SpandrelNetwork

    network = SpandrelNetwork(file, device)
    return LoadedModule(network, network.descriptor.scale, network.descriptor.input_channels)
