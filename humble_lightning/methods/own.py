"""The draws that a module has without any method."""

from typing import Any

import torch

from humble_lightning.core.draws import Draws, NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.methods.variational import DEFAULT_SAMPLES, variational_draws, variational_layers


def own_draws(network: Network, generator: torch.Generator) -> Draws:
    """What the module's ``own_draws`` gives; else samples of its variational layers; else the plain network."""
    module: Any = network.architecture.module
    if hasattr(module, "own_draws"):
        return module.own_draws(network, generator)
    if variational_layers(module):
        return variational_draws(network, DEFAULT_SAMPLES, generator)
    return NetworkDraws(network)
