from pathlib import Path

from dbdn_cli.images.read import open_image


def decode_frames(name):
    return [frame.raster.collect() for frame in open_image(Path(name)).frames]
