"""The state of the random generators, in values that a weights-only load admits."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def random_state(device: torch.device, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """Of Python's, NumPy's and torch's generators, of the device's, and of these further ones."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest],
        "torch": torch.get_rng_state(),
        "device": {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)},
        "generators": [generator.get_state() for generator in generators],
    }


def set_random_state(state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
    """Takes what ``random_state`` gave."""
    kind, keys, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((kind, keys.cpu().numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"].cpu())
    if device.type in state["device"]:
        torch.get_device_module(device).set_rng_state(state["device"][device.type].cpu(), device)
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved.cpu())


def probing(module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """For extra calls of a user's module: ``own_randomness``, unless lazy layers will draw their weights in them."""
    return nullcontext() if any(map(nn.parameter.is_lazy, module.parameters())) else own_randomness(device)


@contextmanager
def own_randomness(device: torch.device, seed: int = 0) -> Iterator[None]:
    """What runs inside is repeatable, and takes nothing from the random numbers of the user's run."""
    state = random_state(device)
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            seeded = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
        yield
    finally:
        set_random_state(state, device)


def in_opposite_pairs(samples: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Standard normal numbers whose mean is 0, so that the draws' mean is the trained network."""
    normals = torch.randn(samples // 2, *shape, generator=generator)
    return torch.cat([normals, -normals, torch.zeros(samples % 2, *shape)])
