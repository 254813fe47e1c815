"""Converts between the torch network and the tensors of a weights file."""

import torch

from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.weights import Tensors, Weights


def load_network(weights: Weights) -> DBDN:
    # The meta device allocates nothing, so an incorrect header costs no memory.
    with torch.device("meta"):
        network = DBDN(weights.header.network, weights.header.scale)
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    if expected != weights.get_shapes("network"):
        raise weights.create_mismatch_error()
    tensors = weights.load_tensors("network")
    network.load_state_dict({n: torch.tensor(t) for n, t in tensors.items()}, assign=True)
    return network


def get_network_tensors(network: DBDN) -> Tensors:
    return {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
