from functools import cache

import numpy as np
import pytest
import torch
from helpers import compute_max_difference, compute_mean_difference, make_photo
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dbdn_cli.engines.torch_engine import TorchEngine
from dbdn_cli.images.pixels import pad_to_four_channels
from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.onnx_engine import DbdnOnnxEngine
from dbdn_cli.models.dbdn.serialization import get_network_tensors
from dbdn_cli.models.dbdn.weights import Header, open_weights, save_weights
from dbdn_train.quantize import quantize_network


@pytest.fixture(scope="module", autouse=True)
def reduce_fixed_costs():
    """Each export would rebuild the operator registry, and OpenMP spins on such small tensors."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        create_registry = staticmethod(cache(ONNXRegistry.from_torchlib))
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", create_registry)
        yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("inter_block_dense", [True, False])
@pytest.mark.parametrize("intra_block_dense", [True, False])
def test_int8_and_float_graphs_match_torch(inter_block_dense, intra_block_dense, tmp_path):
    # With dense blocks, the first keeps its output layer, and the second is folded.
    config = NetworkConfig("small", 4, 8, 2, 2, inter_block_dense, intra_block_dense)
    torch.manual_seed(0)
    network = DBDN(config, 2)
    network.tail.weight.data *= 10  # a residual that is far above the tolerance
    network.zero_flat_response()
    tiles = make_photo(64, 64)[None]
    quantized = quantize_network(network, np.stack([tiles[0], tiles[0, ::-1]]))
    groups = {"network": get_network_tensors(network), "int8": get_network_tensors(quantized)}
    save_weights(tmp_path / "m.safetensors", Header(config, 2), **groups)
    weights = open_weights(tmp_path / "m.safetensors")
    assert ("blocks.1.compress_output.weight" in groups["int8"]) != inter_block_dense

    expected = TorchEngine(network, "cpu", half=False)(tiles)
    assert compute_max_difference(DbdnOnnxEngine(weights, 1, True)(tiles), expected) <= 1
    actual = DbdnOnnxEngine(weights, 1, full_precision=False)(tiles)
    simulated = quantized(torch.from_numpy(pad_to_four_channels(tiles)).permute(0, 3, 1, 2))
    assert compute_max_difference(actual, simulated) <= 1
    valid = np.s_[0, 12:-12, 12:-12]
    network.tail.weight.data *= 0
    network.tail.bias.data *= 0
    bilinear = TorchEngine(network, "cpu", half=False)(tiles)
    residual = compute_mean_difference(bilinear[valid], expected[valid])
    assert compute_mean_difference(actual[valid], expected[valid]) < residual / 10
