"""Describes a spandrel network that runs in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.engines.torch_engine import TorchEngine
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.models.descriptor import LIVE_TENSOR_COUNT, ModelDescriptor, SizeRequirements
from dbdn_cli.models.network_file import NetworkFile
from dbdn_cli.models.spandrel.network import SpandrelNetwork
from dbdn_cli.utils.errors import DbdnError


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _run_on_cpu(path: Path, engine: Engine, thread_count: int, tiles: Pixels) -> Pixels:
    try:
        with limit_threads(thread_count):
            return engine(tiles)
    except MemoryError, DbdnError:
        raise
    except Exception as error:  # each architecture has its own assertions
        _, height, width, _ = tiles.shape
        raise DbdnError(f"{path}: the network fails on a {width}×{height} tile.") from error


def _measure_bytes_per_pixel(network: SpandrelNetwork, engine: Engine, size: int) -> int:
    """Estimate the peak memory from the largest tensor of a trial run at `size` × `size`."""
    tensor_bytes = [0]

    def record_tensors(module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        tensor_bytes.extend(item.nbytes for item in (*inputs, output) if isinstance(item, Tensor))

    model = network.descriptor
    hooks = [module.register_forward_hook(record_tensors) for module in model.model.modules()]
    engine(np.full((1, size, size, model.input_channels), 128, np.uint8))
    for hook in hooks:
        hook.remove()
    return LIVE_TENSOR_COUNT * max(tensor_bytes) // size**2


def create_torch_descriptor(file: NetworkFile, network: SpandrelNetwork) -> ModelDescriptor:
    def create_engine(device: str, precision: Precision, thread_count: int) -> Engine:
        if device == "cpu":
            return partial(
                _run_on_cpu, file.path, TorchEngine(network, device, False), thread_count
            )
        return TorchEngine(SpandrelNetwork(file, device), device, precision == "float16")

    model = network.descriptor
    sizes = model.size_requirements
    requirements = SizeRequirements(max(sizes.minimum, 1), sizes.multiple_of, sizes.square)
    trial_size, _ = requirements.compute_padded_size(64, 64)
    trial_engine = create_engine("cpu", "float32", 1)
    parameter_count = sum(parameter.numel() for parameter in model.model.parameters())
    return ModelDescriptor(
        scale=model.scale,
        input_channels=model.input_channels,
        size_requirements=requirements,
        receptive_radius=None,
        padding_mode=None,
        precisions=("float16", "float32") if model.supports_half else ("float32",),
        gpu_backends=("torch",),
        macs_per_pixel=parameter_count,
        parameter_count=parameter_count,
        bytes_per_pixel=_measure_bytes_per_pixel(network, trial_engine, trial_size),
        is_lightweight=False,
        create_engine=create_engine,
    )
