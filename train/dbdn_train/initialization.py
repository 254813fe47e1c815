"""The network of a new run."""

import torch
from torch.nn import functional

from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.serialization import load_network
from dbdn_train.config import TrainingConfig


def create_initial_network(config: TrainingConfig) -> DBDN:
    """Initialize randomly, then copy every layer that `config.initial_weights` provides."""
    torch.manual_seed(config.request.seed)
    network = DBDN(config.recipe.network, config.scale)
    if config.initial_weights is None:
        return network
    source = load_network(config.initial_weights)
    if (source.config.variant, source.scale) != (network.config.variant, network.scale):
        source.tail = network.tail
    del source.blocks[len(network.blocks) :]
    source.blocks.extend(network.blocks[len(source.blocks) :])
    # Zero weights for added blocks preserve the output. Negative padding removes dropped blocks.
    weight = source.compress.weight
    added_channels = network.compress.weight.shape[1] - weight.shape[1]
    weight.data = functional.pad(weight.data, (0, 0, 0, 0, 0, added_channels))
    network.load_state_dict(source.state_dict())
    return network
