"""Runs DBDN weights through their ONNX graphs, on the CPU or with WebGPU."""

import numpy as np

from dbdn_cli.engines.onnx_engine import InvalidGraphError, OnnxSession
from dbdn_cli.images.pixels import Pixels, pad_to_four_channels
from dbdn_cli.models.dbdn.graphs import load_graph
from dbdn_cli.models.dbdn.weights import Weights
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter


class DbdnOnnxEngine:
    """Quantized weights run in int8, and take only 8-bit tiles, unless `full_precision` is set."""

    def __init__(
        self,
        weights: Weights,
        thread_count: int,
        full_precision: bool,
        reporter: Reporter = SILENT_REPORTER,
        device: str = "cpu",
    ) -> None:
        self._int8 = weights.has_int8 and not full_precision
        graph = load_graph(weights, self._int8, reporter)
        group = "int8" if self._int8 else "network"
        tensors = {f"{group}.{name}": t for name, t in weights.load_tensors(group).items()}
        try:
            self._session = OnnxSession(graph, thread_count, device, tensors)
        except InvalidGraphError as error:
            if device != "cpu":  # probably the driver; if not, the CPU fails too
                raise
            raise weights.create_mismatch_error() from error

    def __call__(self, tiles: Pixels) -> Pixels:
        if self._int8:
            return self._session.run(tiles=pad_to_four_channels(tiles))
        max_value = np.array(np.iinfo(tiles.dtype).max, np.float32)
        result = self._session.run(tiles=tiles.astype(np.uint16, order="C"), peak=max_value)
        return result.astype(tiles.dtype, copy=False)
