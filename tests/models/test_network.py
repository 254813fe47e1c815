import pytest
import torch
from torch.nn import functional

from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.dbdn.network import DBDN

VARIANTS = ["dbdn", "dbdn+", "small"]


@pytest.mark.parametrize(
    ("variant", "counts"),
    [
        ("dbdn", (27_141_827, 27_326_147, 27_289_347)),
        ("dbdn+", (27_142_019, 27_326_659, 27_585_155)),
    ],
)
def test_paper_network_has_published_parameter_count(variant, counts):
    with torch.device("meta"):
        networks = [DBDN(NetworkConfig(variant), scale) for scale in (2, 3, 4)]
    assert tuple(sum(p.numel() for p in n.parameters()) for n in networks) == counts


def trace_connections(modules, run):
    """Return the indices of the `modules` that each later one, and the result, reads directly."""
    computed, detached = [], []

    def detach_output(module, inputs, output):
        # With each output detached, a gradient can only come through a direct connection.
        computed.append(output)
        detached.append(output.detach().requires_grad_())
        return detached[-1]

    for module in modules:
        module.register_forward_hook(detach_output)
    result, connections = run(), []
    for output in [*computed[1:], result]:
        gradients = torch.autograd.grad(
            output.sum(), detached, retain_graph=True, allow_unused=True
        )
        connections.append([i for i, g in enumerate(gradients) if g is not None and g.any()])
    return connections


@pytest.mark.parametrize("inter_block_dense", [True, False])
@pytest.mark.parametrize("intra_block_dense", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_blocks_and_layers_read_expected_tensors(variant, inter_block_dense, intra_block_dense):
    torch.manual_seed(0)
    config = NetworkConfig(variant, 8, 12, 3, 3, inter_block_dense, intra_block_dense)
    # The last entry is the compression, which reads everything in either case.
    expected = {True: [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]], False: [[0], [1], [2], [0, 1, 2, 3]]}

    network = DBDN(config, 2)
    blocks, image = [network.block_zero, *network.blocks], torch.rand(1, 3, 8, 8)
    assert trace_connections(blocks, lambda: network(image)) == expected[inter_block_dense]

    block = DBDN(config, 2).blocks[0]
    layers, features = [block.compress_input, *block.layers], torch.rand(1, 8, 8, 8)
    assert trace_connections(layers, lambda: block(features)) == expected[intra_block_dense]


def test_paper_network_equals_reference_implementation():
    torch.manual_seed(0)
    network = DBDN(NetworkConfig("dbdn", 4, 6, 2, 2), 3)
    state = network.state_dict()

    def apply_conv(name, *inputs):
        weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
        return functional.conv2d(torch.cat(inputs, 1), weight, bias, padding="same")

    image, mean = torch.rand(1, 3, 7, 9), torch.tensor([0.4488, 0.4371, 0.4040]).view(3, 1, 1)
    shallow = apply_conv("head", 255 * (image - mean))
    blocks = [apply_conv("block_zero", shallow)]
    for name in ("blocks.0", "blocks.1"):
        compressed = apply_conv(f"{name}.compress_input", *blocks).relu()
        first = apply_conv(f"{name}.layers.0", compressed).relu()
        second = apply_conv(f"{name}.layers.1", compressed, first).relu()
        blocks.append(apply_conv(f"{name}.compress_output", compressed, first, second) + compressed)
    features = apply_conv("refine", apply_conv("compress", *blocks)) + shallow
    upsampled = functional.conv_transpose2d(
        features, state["tail.0.weight"], state["tail.0.bias"], 3, 3
    )
    torch.testing.assert_close(network(image), apply_conv("tail.1", upsampled) / 255 + mean)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_network_gradient_stays_within_receptive_radius(variant, scale):
    torch.manual_seed(0)
    config = NetworkConfig(variant, 8, 8, 2, 2)
    image = torch.rand(1, 3, 41, 41, requires_grad=True)
    result = DBDN(config, scale)(image)
    assert result.shape == (1, 3, 41 * scale, 41 * scale)
    result[..., 20 * scale : 21 * scale, 20 * scale : 21 * scale].sum().backward()
    max_distance = (image.grad.abs().sum((0, 1)).nonzero() - 20).abs().max()
    assert config.receptive_radius - 1 <= max_distance <= config.receptive_radius
