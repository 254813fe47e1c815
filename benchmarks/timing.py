"""Times whole processes, and generates their input images."""

import itertools
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from dbdn_cli.datasets.local import find_local_images
from dbdn_cli.images.pixels import convert_to_rgb
from dbdn_cli.images.read import read_opaque_pixels
from dbdn_cli.utils.progress import SILENT_REPORTER

# A child inherits its parent's ru_maxrss, so spawn it from a minimal process.
_LAUNCHER = """
import os, sys, time
discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=discard_stdout)
_, status, usage = os.wait4(child, 0)
rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
print(time.perf_counter() - start, usage.ru_maxrss * rss_unit_bytes / 1e6)
sys.exit(bool(status))
"""
_CROP_SIZE = 480


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure_commands(commands, run_count):
    """Run the values of `commands` alternately; return the fastest Measurement for each key."""
    measurements = {label: [] for label in commands}
    for _ in range(run_count):
        for label, command in commands.items():
            arguments = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
            seconds, peak_megabytes = subprocess.check_output(arguments).split()
            measurements[label].append(Measurement(float(seconds), float(peak_megabytes)))
    return {label: min(runs) for label, runs in measurements.items()}


class MosaicGenerator:
    """Generates images of any size from crops of photos, cycling through `directory`."""

    def __init__(self, directory):
        images = map(read_opaque_pixels, find_local_images(directory, SILENT_REPORTER))
        self._crops = itertools.cycle(
            convert_to_rgb(image[:_CROP_SIZE, :_CROP_SIZE])
            for image in images
            if min(image.shape[:2]) >= _CROP_SIZE
        )

    def __call__(self, width, height):
        rows, columns = (range(0, size, _CROP_SIZE) for size in (height, width))
        mosaic = np.vstack([np.hstack([next(self._crops) for _ in columns]) for _ in rows])
        return np.ascontiguousarray(mosaic[:height, :width])
