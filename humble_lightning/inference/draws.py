"""The contract between methods and the Predictor, and the implementation that most methods share."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from humble_lightning.inference.inputs import Inputs, first_tensor, row_count, take_rows
from humble_lightning.inference.network import Architecture, Network, Tensors
from humble_lightning.inference.stored import Stored

log = logging.getLogger(__name__)

# The most numbers in one activation of a vectorised pass. Small on a CPU, where it pays to stay in the cache.
ACTIVATION_LIMIT = {"cpu": 2**22, "accelerator": 2**26}
# Weight samples beyond this many bytes wait in host memory.
DEVICE_WEIGHT_LIMIT = 2**30


class Draws(nn.Module, Stored):
    """A fixed, finite set of variants of a network. Maps inputs to outputs of shape ``(draws, rows, ...)``."""

    count: int
    #: What ``own`` supplies. ``"aleatoric"`` replaces the usual split; any other name is a score.
    own_names: tuple[str, ...] = ()

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        """What only this method can read from its outputs, each of shape ``(draws, rows)``."""
        return {}

    def prepare(self, inputs: Inputs) -> None:
        """Sees a real batch before the first call, to plan how to run."""

    @property
    def network(self) -> Network:
        """The first network inside, which speaks for the architecture, device and type."""
        return next(part for part in self.modules() if isinstance(part, Network))

    @property
    def footprint(self) -> int:
        """Roughly how many numbers a backward pass keeps for each row."""
        return sum(part.footprint for part in self.children() if isinstance(part, Draws))

    def all_weights(self) -> Iterator[Tensor]:
        for part in self.children():
            if isinstance(part, Draws):
                yield from part.all_weights()


class Noise(nn.Module, Stored):
    """A fixed disturbance of activations that differs from draw to draw."""

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        """Disturbs one forward pass, calling ``touched`` as it does. ``draw`` is a tensor, maybe vectorised."""
        raise NotImplementedError


class NetworkDraws(Draws):
    """Draws that override some of a network's tensors, disturb its activations, or both.

    Args:
        network: The weights that all draws share.
        count: The number of draws.
        overrides: Tensors by name, with one leading entry for each draw.
        noise: A disturbance of the activations.
        plan: What ``prepare`` found out.
    """

    kind = "network_draws"

    def __init__(
        self,
        network: Network,
        count: int = 1,
        overrides: Mapping[str, Tensor] | None = None,
        noise: Noise | None = None,
        plan: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.base, self.count, self.noise, self.plan = network, count, noise, plan or {"vectorise": False}
        overrides = overrides or {}
        self._overrides = Tensors(overrides, on_host=sum(t.nbytes for t in overrides.values()) > DEVICE_WEIGHT_LIMIT)
        if not self._overrides.on_host:
            self._overrides.to(network.reference.device)

    @classmethod
    def from_weights(cls, network: Network, count: int, samples: Iterable[Mapping[str, Tensor]]) -> "NetworkDraws":
        """Stacks ``count`` sets of overrides in host memory, one at a time."""
        stacked: dict[str, Tensor] = {}
        for draw, sample in enumerate(samples):
            for name, tensor in sample.items():
                if name not in stacked:
                    like = torch.empty_like(network.weights[name], device="meta")  # keeps channels-last
                    stacked[name] = torch.empty_strided(
                        (count, *like.shape), (like.numel(), *like.stride()), dtype=like.dtype
                    )
                stacked[name][draw] = tensor
        return cls(network, count, stacked)

    def forward(self, inputs: Inputs) -> Tensor:
        with self.base.architecture.evaluating():
            return self._vectorised(inputs) if self.plan["vectorise"] else self._loop(inputs, range(self.count))

    @torch.no_grad()
    def prepare(self, inputs: Inputs) -> None:
        """Vectorises where that runs and gives the loop's result; layers before the first difference then run once."""
        inputs = take_rows(inputs, slice(2))
        overrides = self._overrides.as_dict()
        first = {name: tensor[0].to(self.base.reference.device) for name, tensor in overrides.items()}
        with self.base.architecture.evaluating():
            self._one(inputs, self._indices()[0], first)  # what is made once and kept must not be measured
            with _Meter(first.values()) as meter:
                self._one(inputs, self._indices()[0], first, meter.touch)
            rows = row_count(inputs)
            # Vectorised convolution weights are slower than a loop.
            vectorise = self.count > 1 and not self._overrides.on_host and all(t.ndim < 3 for t in first.values())
            vectorise = vectorise and self._vectorising_agrees(inputs)
        self.plan = {
            "vectorise": vectorise,
            "widest": meter.widest / first_tensor(inputs).numel(),
            "footprint": (meter.shared * (1 if vectorise else self.count) + meter.separate * self.count) // rows,
        }

    @property
    def footprint(self) -> int:
        return self.plan.get("footprint", 0)

    def all_weights(self) -> Iterator[Tensor]:
        yield from self.base.weights.values()
        for stacked in self._overrides.as_dict().values():
            yield from stacked

    def arguments(self) -> dict[str, Any]:
        overrides = self._overrides.as_dict()
        return {
            "network": self.base,
            "count": self.count,
            "overrides": overrides,
            "noise": self.noise,
            "plan": self.plan,
        }

    def _indices(self) -> Tensor:
        return torch.arange(self.count, device=self.base.reference.device)

    def _one(
        self, inputs: Inputs, draw: Tensor, overrides: dict[str, Tensor], touched: Callable[[], None] = lambda: None
    ) -> Tensor:
        architecture = self.base.architecture
        with self.noise.applied(architecture, draw, touched) if self.noise else nullcontext():
            return architecture.call(self.base.weights | overrides, inputs)

    def _loop(self, inputs: Inputs, draws: Iterable[int]) -> Tensor:
        indices, overrides = self._indices(), self._overrides.as_dict()
        return torch.stack(
            [
                self._one(inputs, indices[draw], {name: t[draw].to(indices.device) for name, t in overrides.items()})
                for draw in draws
            ]
        )

    def _map(self, inputs: Inputs, draws: slice) -> Tensor:
        overrides = {name: tensor[draws] for name, tensor in self._overrides.as_dict().items()}
        return torch.vmap(lambda draw, own: self._one(inputs, draw, own))(self._indices()[draws], overrides)

    def _vectorised(self, inputs: Inputs) -> Tensor:
        if torch.compiler.is_exporting():
            return self._map(inputs, slice(None))
        tensor = first_tensor(inputs)
        limit = ACTIVATION_LIMIT["cpu" if tensor.is_cpu else "accelerator"]
        pairs = max(1, int(limit / max(1, self.plan["widest"] * tensor.shape[1:].numel())))
        # Rows are split before draws, since each group of draws runs the shared layers again.
        draws, rows = min(pairs, self.count), max(1, pairs // self.count)
        parts = [take_rows(inputs, slice(start, start + rows)) for start in range(0, max(1, len(tensor)), rows)]
        groups = [slice(start, start + draws) for start in range(0, self.count, draws)]
        return _join([_join([self._map(part, group) for group in groups], 0) for part in parts], 1)

    def _vectorising_agrees(self, inputs: Inputs) -> bool:
        try:
            mapped = self._map(inputs, slice(2))
        except (RuntimeError, ValueError, TypeError, NotImplementedError) as error:
            log.debug("Draws run in a loop, since vmap fails: %s", error)
            return False
        return nearly_equal(mapped, self._loop(inputs, range(2)))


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

    def forward(self, inputs: Inputs) -> Tensor:
        return torch.cat([member(inputs) for member in self.members])

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        parts = outputs.split([member.count for member in self.members])
        owns = [member.own(part) for member, part in zip(self.members, parts, strict=True)]
        return {name: torch.cat([own[name] for own in owns]) for name in self.own_names}

    def prepare(self, inputs: Inputs) -> None:
        for member in self.members:
            member.prepare(inputs)

    def arguments(self) -> dict[str, Any]:
        return {"members": self.members}


def unite(members: Sequence[Draws]) -> Draws:
    """Plain networks become overrides of the first, so that the layers they share can run once."""
    if not all(type(member) is NetworkDraws and member.count == 1 for member in members):
        return Union(members)
    weights = [member.network.weights for member in members]
    differing = [name for name, tensor in weights[0].items() if any(own[name] is not tensor for own in weights)]
    samples = ({name: own[name] for name in differing} for own in weights)
    return NetworkDraws.from_weights(members[0].network, len(members), samples)


def nearly_equal(first: Tensor, second: Tensor) -> bool:
    """Equal but for the rounding of another batch size, kernel or device."""
    if first.shape != second.shape:
        return False
    coarse = min(first.element_size(), second.element_size()) < 4
    tolerance = 5e-2 if coarse else 1e-3 if first.is_cpu and second.is_cpu else 1e-2
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    finite = second[second.isfinite()].abs()
    scale = float(finite.max()) if len(finite) else 0.0
    return torch.allclose(first, second, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _Meter(TorchFunctionMode):
    """Sizes the activations of one pass, before and after the first thing that differs between draws."""

    def __init__(self, overrides: Iterable[Tensor]) -> None:
        super().__init__()
        self.overrides = {id(tensor) for tensor in overrides}
        self.diverged = False
        self.shared = self.separate = self.widest = 0

    def touch(self) -> None:
        self.diverged = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result._base is None:
            self.diverged = self.diverged or any(id(argument) in self.overrides for argument in args)
            if self.diverged:
                self.separate += result.numel()
                self.widest = max(self.widest, result.numel())
            else:
                self.shared += result.numel()
        return result
