"""The draws of an ensemble."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from humble_lightning.core import draws
from humble_lightning.core.draws import Draws, NetworkDraws, Terms
from humble_lightning.core.trees import Inputs, Rows, add_rows


class Union(Draws):
    """All the draws of several members, equally weighted."""

    kind = "union"

    def __init__(self, members: Sequence[Draws]) -> None:
        super().__init__()
        self.members = list(members)
        for index, member in enumerate(members):
            self.add_module(str(index), member)
        self.count = sum(member.count for member in members)
        self.own_names = members[0].own_names
        parts = [part for part in self.modules() if isinstance(part, NetworkDraws)]
        if sum(part.override_bytes for part in parts) > draws.DEVICE_WEIGHT_LIMIT:
            for part in parts:
                part.wait_on_host()

    def forward(self, inputs: Inputs) -> Tensor:
        return torch.cat([member(inputs) for member in self.members])

    def stages(self) -> list[int]:
        """Whole members."""
        return [sum(member.count for member in self.members[:count]) for count in draws.ladder(len(self.members))]

    def some(self, inputs: Inputs, start: int, stop: int) -> Tensor:
        return torch.cat([member(inputs) for member in self._between(start, stop)])

    def summed(self, inputs: Inputs, terms: Terms) -> Rows:
        return add_rows(member.summed(inputs, terms) for member in self.members)

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        members = self._between(0, len(outputs))
        parts = outputs.split([member.count for member in members])
        owns = [member.own(part) for member, part in zip(members, parts, strict=True)]
        return {name: torch.cat([own[name] for own in owns]) for name in self.own_names}

    def prepare(self, inputs: Inputs) -> None:
        for member in self.members:
            member.prepare(inputs)

    def _between(self, start: int, stop: int) -> list[Draws]:
        ends = itertools.accumulate(member.count for member in self.members)
        return [member for member, end in zip(self.members, ends, strict=True) if start < end <= stop]


def unite(members: Sequence[Draws]) -> Draws:
    """The draws of all members. Plain networks become overrides of the first, so that shared layers run once."""
    if not all(isinstance(member, NetworkDraws) and member.is_plain for member in members):
        return Union(members)
    weights = [member.network.weights for member in members]
    differing = [name for name, tensor in weights[0].items() if any(own[name] is not tensor for own in weights)]
    samples = ({name: own[name] for name in differing} for own in weights)
    return NetworkDraws.from_weights(members[0].network, len(members), samples)
