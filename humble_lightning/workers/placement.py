"""Which process hosts each member, on which device, with which seed."""

from collections.abc import Sequence

import numpy as np
import torch

from humble_lightning.errors import HumbleError


def hosted(
    members: int, rank: int, ranks: int, own: torch.device, devices: Sequence[torch.device] = ()
) -> dict[int, torch.device]:
    """The members that this rank starts workers for. Member 0 is the user's own module."""
    if devices and ranks > 1:
        raise HumbleError("Under DDP the members share the Trainer's devices. Leave DeepEnsemble's devices unset.")
    choices = devices or [own]
    return {member: choices[member % len(choices)] for member in range(1, members) if member % ranks == rank}


def granted_devices(devices: Sequence[int | str]) -> list[torch.device]:
    """A whole number is a CUDA index."""
    try:
        granted = [
            torch.device("cuda", device) if isinstance(device, int) else torch.device(device) for device in devices
        ]
    except (RuntimeError, TypeError) as error:
        raise HumbleError(f"devices must list GPU indices or device names, such as [0, 1], not {devices!r}.") from error
    for device in granted:
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise HumbleError(f"devices names {device}, and this machine has {torch.cuda.device_count()} GPUs.")
    return granted


def member_seeds(seed: int, members: int) -> list[int]:
    """Hashed, so that the members of runs with neighbouring seeds do not coincide. The first is member 0's own."""
    return [seed, *(int(np.random.SeedSequence([seed, k]).generate_state(1)[0]) for k in range(1, members))]
