"""Runs `Upscaler` on networks that a test defines as NumPy functions."""

from dbdn_cli import Upscaler
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.utils.progress import Reporter

_DEFAULT_FIELDS = {
    "scale": 2,
    "receptive_radius": 1,
    "padding_mode": "symmetric",
    "precisions": ("float32",),
    "macs_per_pixel": 1,
    "bytes_per_pixel": 1,
    "is_lightweight": True,
}


class WarningRecorder(Reporter):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


def upsample(tiles):
    return tiles.repeat(2, 1).repeat(2, 2)


def create_custom_upscaler(create_engine, descriptor_fields, **options):
    descriptor = ModelDescriptor(create_engine=create_engine, **_DEFAULT_FIELDS | descriptor_fields)
    upscaler = Upscaler(**options)
    upscaler.model.get_descriptor = lambda scale: descriptor
    return upscaler
