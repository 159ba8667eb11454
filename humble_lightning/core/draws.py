"""The contract between methods and the Predictor, and the implementation that most methods share."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from humble_lightning.core.inputs import Inputs, channels_last, first_tensor, map_tensors, row_count, take_rows
from humble_lightning.core.network import Architecture, Network, Tensors
from humble_lightning.core.savable import Savable

log = logging.getLogger(__name__)

# The most numbers in one activation of a pass. Small on a CPU, where it pays to stay in the cache.
ACTIVATION_LIMIT = {"cpu": 2**23, "accelerator": 2**26}
# On a CPU, vmap's own kernels are slower than a loop's once one draw has this many numbers to itself.
LOOP_FROM = 2**20
# Weight samples beyond this many bytes wait in host memory.
DEVICE_WEIGHT_LIMIT = 2**30


class Draws(nn.Module, Savable):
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


class Noise(nn.Module, Savable):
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
                    like = torch.empty_like(network.weights[name], device="meta")  # keeps its memory layout
                    stacked[name] = torch.empty_strided(
                        (count, *like.shape), (like.numel(), *like.stride()), dtype=like.dtype
                    )
                stacked[name][draw] = tensor
        return cls(network, count, stacked)

    def forward(self, inputs: Inputs) -> Tensor:
        with self.base.architecture.evaluating():
            if torch.compiler.is_exporting():
                return (
                    self._map(inputs, slice(None)) if self.plan["vectorise"] else self._loop(inputs, range(self.count))
                )
            return self._in_chunks(self.laid_out(inputs))

    def laid_out(self, inputs: Inputs) -> Inputs:
        """The same inputs, in the memory layout that runs fastest."""
        turn = self.plan.get("channels_last") and first_tensor(inputs).is_cpu
        return map_tensors(channels_last, inputs) if turn else inputs

    @torch.no_grad()
    def prepare(self, inputs: Inputs) -> None:
        """Takes each faster way that runs and gives the plain loop's result.

        Vectorised, the layers before the first difference run once. Channels-last about halves a CNN's time on a CPU.
        """
        inputs, overrides = take_rows(inputs, slice(2)), self._overrides.as_dict()
        first = {name: tensor[0].to(self.base.reference.device) for name, tensor in overrides.items()}
        with self.base.architecture.evaluating():
            probed = range(min(2, self.count))
            expected = self._loop(inputs, probed)
            with _Meter(first.values()) as meter:
                self._one(inputs, self._indices()[0], first, meter.touch)
            # Vectorised convolution weights are slower than a loop.
            vectorise = self.count > 1 and not self._overrides.on_host and all(t.ndim < 3 for t in first.values())
            vectorise = vectorise and _agrees(lambda: self._map(inputs, slice(2)), expected)
            turned = map_tensors(channels_last, inputs)
            turn = first_tensor(inputs).ndim == 4 and _agrees(
                lambda: self._map(turned, slice(2)) if vectorise else self._loop(turned, probed), expected
            )
        size, rows = first_tensor(inputs).numel(), row_count(inputs)
        self.plan = {
            "vectorise": vectorise,
            "channels_last": turn,
            "widest": meter.widest / size,
            "widest_shared": meter.widest_shared / size,
            # Given only where a loop would repeat little.
            "separate": meter.separate / size if 4 * meter.shared < meter.separate else 0,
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

    def _in_chunks(self, inputs: Inputs) -> Tensor:
        tensor = first_tensor(inputs)
        large = tensor.is_cpu and self.plan.get("separate", 0) * tensor.numel() >= LOOP_FROM
        vectorise = self.plan["vectorise"] and not large
        limit = ACTIVATION_LIMIT["cpu" if tensor.is_cpu else "accelerator"]
        pairs, rows = (
            max(1, int(limit / max(1, self.plan.get(key, 0) * tensor.shape[1:].numel())))
            for key in ("widest", "widest_shared")
        )
        # Rows are split before draws, since each group of draws runs the shared layers again.
        draws, rows = min(pairs, self.count), min(rows, max(1, pairs // self.count) if vectorise else pairs)
        if not vectorise and not tensor.is_cpu:
            rows = max(1, len(tensor))  # it fitted in training, and waiting weights should move only once
        parts = [take_rows(inputs, slice(start, start + rows)) for start in range(0, max(1, len(tensor)), rows)]
        if not vectorise:
            return _join([self._loop(part, range(self.count)) for part in parts], 1)
        groups = [slice(start, start + draws) for start in range(0, self.count, draws)]
        return _join([_join([self._map(part, group) for group in groups], 0) for part in parts], 1)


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


def fastest_layout(network: Network, inputs: Inputs) -> Callable[[Inputs], Inputs]:
    """For methods that run the network themselves."""
    plain = NetworkDraws(network)
    plain.prepare(inputs)
    return plain.laid_out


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


def _agrees(attempt: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        return nearly_equal(attempt(), expected)
    except (RuntimeError, ValueError, TypeError, NotImplementedError, AssertionError) as error:
        log.debug("A faster way to run the draws fails: %s", error)
        return False


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _Meter(TorchFunctionMode):
    """Sizes the activations of one pass, before and after the first thing that differs between draws."""

    def __init__(self, overrides: Iterable[Tensor]) -> None:
        super().__init__()
        self.overrides = {id(tensor) for tensor in overrides}
        self.diverged = False
        self.shared = self.separate = self.widest = self.widest_shared = 0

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
                self.widest_shared = max(self.widest_shared, result.numel())
        return result
