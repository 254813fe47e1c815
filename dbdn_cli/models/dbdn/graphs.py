"""Finds the ONNX graph for a weights file: bundled, cached, or exported now."""

from pathlib import Path

import dbdn_weights
from dbdn_cli.models.dbdn.weights import Weights
from dbdn_cli.utils.cache import load_entry, save_entry
from dbdn_cli.utils.files import get_cache_directory
from dbdn_cli.utils.progress import Reporter

BUNDLED_GRAPHS_DIRECTORY = Path(dbdn_weights.__file__).with_name("graphs")
# Increment this when the exported graph's interface or results change, to invalidate the cache.
_REVISION = 2


def get_graph_name(weights: Weights, int8: bool) -> str:
    header = weights.header
    layout = "float"
    if int8:
        layout = "int8-folded" if weights.is_int8_folded else "int8"
    return f"{header.network}-x{header.scale}-{layout}-r{_REVISION}.onnx"


def load_graph(weights: Weights, int8: bool, reporter: Reporter) -> bytes:
    name = get_graph_name(weights, int8)
    if (BUNDLED_GRAPHS_DIRECTORY / name).exists():
        return (BUNDLED_GRAPHS_DIRECTORY / name).read_bytes()
    cache_path = get_cache_directory() / "graphs" / name
    if graph := load_entry(cache_path):
        return graph
    reporter.info("Exporting this network configuration to ONNX. The result is cached.")
    with reporter.track_step("Exporting"):
        from dbdn_cli.models.dbdn.export import export_graph

        graph = export_graph(weights, int8)
    save_entry(cache_path, graph)
    return graph
