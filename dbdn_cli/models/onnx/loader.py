"""Describes an ONNX graph to the upscaler."""

from functools import partial
from pathlib import Path

import numpy as np

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.engines.onnx_engine import InvalidGraphError, OnnxSession
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.models.onnx.analysis import analyze_graph
from dbdn_cli.models.onnx.rewriting import clear_symbolic_sizes, replace_prelu
from dbdn_cli.models.onnx.signature import Signature, UnsupportedGraphError, find_signature
from dbdn_cli.utils.errors import DbdnError, ModelError

# A larger overlap costs more time than its exactness is worth: RRDBNet's radius is about 350.
_MAX_EXACT_RADIUS = 48


def _upscale_tiles(session: OnnxSession, signature: Signature, tiles: Pixels) -> Pixels:
    max_value = np.float32(np.iinfo(tiles.dtype).max)
    batch = np.moveaxis(tiles, 3, signature.input_channel_axis) / max_value
    batch = batch.repeat(signature.batch_size, 0).astype(signature.dtype, order="C", copy=False)
    output = session.run(**{signature.input_name: batch})
    output = output[:: signature.batch_size].astype(np.float32, copy=False)
    output = np.moveaxis(output, signature.output_channel_axis, 3)
    count, height, width, channel_count = tiles.shape
    if output.shape != (count, height * signature.scale, width * signature.scale, channel_count):
        raise InvalidGraphError(f"unexpected output shape {output.shape}")
    if not np.isfinite(output).all():
        raise FloatingPointError
    output *= max_value
    return output.round(out=output).clip(0, max_value, out=output).astype(tiles.dtype, order="C")


def _run_on_cpu(path: Path, engine: Engine, tiles: Pixels) -> Pixels:
    """A failure on the CPU is the model's. One on a GPU may be the driver's."""
    try:
        return engine(tiles)
    except InvalidGraphError as error:
        _, height, width, _ = tiles.shape
        raise DbdnError(f"{path}: the graph fails on a {width}×{height} tile.") from error
    except FloatingPointError as error:
        raise ModelError(f"{path}: corrupt weights (the output is not finite).") from error


def create_descriptor(path: Path, graph: bytes) -> ModelDescriptor:
    """`graph` takes and returns values from 0 to 1. `path` is for messages."""
    graph = clear_symbolic_sizes(graph)
    try:
        signature = find_signature(OnnxSession(graph, thread_count=1))
    except InvalidGraphError as error:
        raise ModelError(
            f"{path}: corrupt ONNX graph, or one whose operators or version are not supported."
        ) from error
    except UnsupportedGraphError as error:
        raise ModelError(f"{path}: not an image-to-image model: {error}.") from error

    def create_engine(device: str, precision: Precision, thread_count: int) -> Engine:
        if device != "cpu":
            return partial(_upscale_tiles, OnnxSession(graph, thread_count, device), signature)
        session = OnnxSession(replace_prelu(graph), thread_count)
        return partial(_run_on_cpu, path, partial(_upscale_tiles, session, signature))

    analysis = analyze_graph(graph, signature)
    radius = analysis.receptive_radius
    return ModelDescriptor(
        scale=signature.scale,
        input_channels=signature.channel_count,
        size_requirements=signature.size_requirements,
        receptive_radius=None if radius is None or radius > _MAX_EXACT_RADIUS else radius,
        padding_mode=None,
        # The graph determines its own precision.
        precisions=("float32",),
        gpu_backends=("webgpu",),
        macs_per_pixel=analysis.macs_per_pixel or analysis.parameter_count,
        counted_macs_per_pixel=analysis.macs_per_pixel,
        parameter_count=analysis.parameter_count or None,
        bytes_per_pixel=analysis.bytes_per_pixel,
        is_lightweight=False,
        create_engine=create_engine,
    )
