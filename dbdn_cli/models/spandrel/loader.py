"""Describes a PyTorch file of another architecture to the upscaler.

A convolutional network is converted to ONNX once. Later runs import no torch, and are faster.
"""

from dataclasses import replace

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.models.network_file import NetworkFile
from dbdn_cli.models.onnx import loader as onnx_loader
from dbdn_cli.models.spandrel.extra import require_spandrel
from dbdn_cli.utils.cache import get_converted_directory, load_entry, save_entry
from dbdn_cli.utils.progress import Reporter

# Increment this when the conversion changes, to invalidate cached graphs.
_REVISION = 2


def _create_converted_descriptor(file: NetworkFile, graph: bytes) -> ModelDescriptor:
    descriptor = onnx_loader.create_descriptor(file.path, graph)

    def create_engine(device: str, precision: Precision, thread_count: int) -> Engine:
        if device in ("cpu", "webgpu"):
            return descriptor.create_engine(device, precision, thread_count)
        from dbdn_cli.engines.torch_engine import TorchEngine
        from dbdn_cli.models.spandrel.network import SpandrelNetwork

        network = SpandrelNetwork(file, device)
        half = precision == "float16" and network.descriptor.supports_half
        return TorchEngine(network, device, half)

    return replace(
        descriptor,
        precisions=("float16", "float32"),
        gpu_backends=("torch", "webgpu"),
        create_engine=create_engine,
    )


def create_descriptor(file: NetworkFile, reporter: Reporter) -> ModelDescriptor:
    require_spandrel(file.path)
    cache_path = get_converted_directory() / f"{file.sha256}-r{_REVISION}.onnx"
    if graph := load_entry(cache_path):
        return _create_converted_descriptor(file, graph)
    with reporter.track_step("Loading the model"):
        from dbdn_cli.models.spandrel.conversion import convert_network, is_convertible
        from dbdn_cli.models.spandrel.network import SpandrelNetwork
        from dbdn_cli.models.spandrel.torch_loader import create_torch_descriptor, limit_threads

        # After a fork, OpenMP deadlocks in a thread that had used more than one before it.
        with limit_threads(1):
            network = SpandrelNetwork(file)
            if is_convertible(network):
                with reporter.track_step("Converting the model to ONNX, once"):
                    graph = convert_network(network)
            if not graph:
                return create_torch_descriptor(file, network)
    save_entry(cache_path, graph)
    return _create_converted_descriptor(file, graph)
