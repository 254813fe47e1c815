"""Describes a DBDN weights file to the upscaler."""

from functools import partial

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.models.dbdn.macs import count_macs_per_pixel
from dbdn_cli.models.dbdn.smooth_regions import interpolate_smooth_regions
from dbdn_cli.models.dbdn.weights import Weights
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.utils.progress import Reporter


def create_descriptor(weights: Weights, reporter: Reporter) -> ModelDescriptor:
    config, scale = weights.header.network, weights.header.scale

    def create_engine(device: str, precision: Precision, thread_count: int) -> Engine:
        if device not in ("cpu", "webgpu"):
            from dbdn_cli.engines.torch_engine import TorchEngine
            from dbdn_cli.models.dbdn.serialization import load_network

            return TorchEngine(load_network(weights), device, half=precision == "float16")
        from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine

        engine = DbdnOnnxEngine(weights, thread_count, precision != "int8", reporter, device)
        if precision == "int8":
            return partial(interpolate_smooth_regions, engine, scale, config.receptive_radius)
        return engine

    macs_per_pixel = count_macs_per_pixel(weights)
    return ModelDescriptor(
        scale=scale,
        receptive_radius=config.receptive_radius,
        # The paper's variants pad with zeros, as published.
        padding_mode="symmetric" if config.is_small_variant else None,
        precisions=("int8", "float16", "float32") if weights.has_int8 else ("float16", "float32"),
        gpu_backends=("torch", "webgpu"),
        macs_per_pixel=macs_per_pixel,
        counted_macs_per_pixel=macs_per_pixel,
        parameter_count=weights.parameter_count,
        # The widest layer's input exists twice: before and after concatenation.
        bytes_per_pixel=2 * 4 * config.max_input_channels,
        is_lightweight=config.is_small_variant,
        create_engine=create_engine,
    )
