"""Converts the purely convolutional architectures to ONNX."""

import torch

from dbdn_cli.engines.onnx_engine import InvalidGraphError, OnnxSession
from dbdn_cli.models.onnx.export import export_module
from dbdn_cli.models.spandrel.network import SpandrelNetwork


def is_convertible(network: SpandrelNetwork) -> bool:
    """Whether the network has no control flow that depends on the size, which export would fix."""
    model = network.descriptor
    is_plain_esrgan = model.architecture.id == "ESRGAN" and not model.model.shuffle_factor
    # FDnCNN takes a noise map as a further channel, which spandrel adds outside the module.
    is_plain_dncnn = model.architecture.id == "DnCNN" and model.model.mode != "FDnCNN"
    # SPAN replaces its weights in `forward`, which crashes the exporter.
    return is_plain_esrgan or is_plain_dncnn or model.architecture.id == "Compact"


def convert_network(network: SpandrelNetwork) -> bytes | None:
    """Return the graph, or None if it does not reproduce the network."""
    model = network.descriptor
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(1, model.input_channels, 11, 14, generator=generator)
    try:
        graph = export_module(model.model, model.input_channels)
        output = torch.from_numpy(OnnxSession(graph, thread_count=1).run(input=image.numpy()))
    except torch.onnx.OnnxExporterError, InvalidGraphError:
        return None
    return graph if torch.allclose(output.clamp(0, 1), network(image), atol=1e-3) else None
