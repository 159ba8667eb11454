"""The contract between methods and the Predictor, and the implementation that most methods share."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.devices import visiting
from humble_lightning.core.network import Network, Tensors
from humble_lightning.core.savable import Savable
from humble_lightning.core.sharing import Meter, running_once
from humble_lightning.core.tensors import channels_last, nearly_equal
from humble_lightning.core.trees import Inputs, Rows, add_rows, join_rows, map_tensors, take_rows, tensors_in

log = logging.getLogger(__name__)

# The most numbers in one activation of a pass. Small on a CPU, where it pays to stay in the cache.
ACTIVATION_LIMIT = {"cpu": 2**23, "accelerator": 2**26}
# On a CPU, vmap's own kernels are slower than a loop's once one draw has this many numbers to itself.
LOOP_FROM = 2**20
# Weight samples beyond this many bytes wait in host memory.
DEVICE_WEIGHT_LIMIT = 2**30


#: Sums, over the draws of outputs of shape ``(draws, rows, ...)``, of whatever a task pools.
type Terms = Callable[[Tensor], Rows]


class Draws(nn.Module, Savable):
    """A fixed, finite set of variants of a network. Maps inputs to outputs of shape ``(draws, rows, ...)``.

    Its methods take ``inputs``, which are the network's arguments for one batch, or the ``outputs`` for them.
    """

    count: int
    #: What ``own`` supplies. ``"aleatoric"`` replaces the usual split; any other name is a score.
    own_names: tuple[str, ...] = ()

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        """What only this method can read from its outputs, by name, each of shape ``(draws, rows)``."""
        return {}

    def summed(self, inputs: Inputs, terms: Terms) -> Rows:
        """``terms`` of all draws' outputs. A subclass may add them up a few draws at a time, to save memory."""
        return terms(self(inputs))

    def stages(self) -> list[int]:
        """After how many draws it is worth asking whether more are needed. The last is ``count``."""
        return [self.count]

    def some(self, inputs: Inputs, start: int, stop: int) -> Tensor:
        """The outputs of the draws from ``start``, which is 0 or one of ``stages``, up to ``stop``, a later one."""
        return self(inputs)[start:stop]

    def plain(self, inputs: Inputs) -> Tensor:
        """The outputs of the one network that the draws vary, or of an ensemble's first: ``(rows, ...)``."""
        inner = next((part for part in self.children() if isinstance(part, Draws)), None)
        return self.network(inputs) if inner is None else inner.plain(inputs)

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
        """Every weight of every draw. Those that draws share may come more than once."""
        for part in self.children():
            if isinstance(part, Draws):
                yield from part.all_weights()

    def stop_sharing(self) -> None:
        """Takes a copy of the frozen weights that are shared with the user's module, which may then change."""
        networks = [part for part in self.modules() if isinstance(part, Network)]
        shared = {id(tensor) for network in networks for tensor in network.shares_weights()}
        self._apply(lambda tensor: tensor.clone() if id(tensor) in shared else tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A tensor that members share is moved once, and stays shared."""
        moved: dict[int, tuple[Tensor, Tensor]] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in moved:
                moved[id(tensor)] = (tensor, fn(tensor))  # the original is kept, so that its id stays its own
            return moved[id(tensor)][1]

        return super()._apply(once, recurse)


class Noise(nn.Module, Savable):
    """A fixed disturbance of activations that differs from draw to draw.

    In its methods:

    - ``architecture`` is the module whose layers it hooks.
    - ``draw`` is the draw's number, as a tensor that may be vectorised.
    - ``touched`` is to be called wherever it changes an activation, since all before that runs once.
    """

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        """A context that disturbs one forward pass."""
        raise NotImplementedError

    def applied_to(
        self, inputs: Inputs, architecture: Architecture, draw: Tensor, touched: Callable[[], None]
    ) -> AbstractContextManager:
        """What to define in place of ``applied``, for a disturbance that must see the ``inputs``."""
        return self.applied(architecture, draw, touched)


class NetworkDraws(Draws):
    """Draws that override some of a network's tensors, disturb its activations, or both.

    Args:
        network: The weights that all draws share.
        count: The number of draws.
        overrides: Tensors by name, each of shape ``(draws, *weight.shape)``.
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
        self.base = network
        self.count = count
        self.noise = noise
        self.plan = plan or {"vectorise": False}
        self._overrides = Tensors(overrides or {})
        if self.override_bytes > DEVICE_WEIGHT_LIMIT:
            self.wait_on_host()
        self._overrides.to(network.reference.device)

    @classmethod
    def from_weights(cls, network: Network, count: int, samples: Iterable[Mapping[str, Tensor]]) -> NetworkDraws:
        """Stacks ``count`` sets of overrides for ``network`` in host memory, one of ``samples`` at a time."""
        stacked: dict[str, Tensor] = {}
        for draw, sample in enumerate(samples):
            for name, tensor in sample.items():
                if name not in stacked:
                    like = torch.empty_like(network.weights[name], device="meta")  # keeps its memory layout
                    strides = (like.numel(), *like.stride())
                    stacked[name] = torch.empty_strided((count, *like.shape), strides, dtype=like.dtype)
                stacked[name][draw] = tensor
        return cls(network, count, stacked)

    @property
    def is_plain(self) -> bool:
        """Whether this is one network and nothing more."""
        return type(self) is NetworkDraws and self.count == 1 and self.noise is None and not self._overrides.as_dict()

    @property
    def override_bytes(self) -> int:
        """The size of the tensors that differ between draws."""
        return sum(tensor.nbytes for tensor in self._overrides.as_dict().values())

    def wait_on_host(self) -> None:
        """Keeps those tensors in host memory, from where they move one draw at a time."""
        self._overrides = Tensors(self._overrides.as_dict(), on_host=True)
        self.plan = self.plan | {"vectorise": False}

    def forward(self, inputs: Inputs) -> Tensor:
        return self._outputs(inputs, range(self.count))

    def stages(self) -> list[int]:
        """Each stage repeats what the draws share, so that must be little."""
        is_separate = self.plan.get("mostly_separate") and type(self).forward is NetworkDraws.forward
        return ladder(self.count) if is_separate else [self.count]

    def some(self, inputs: Inputs, start: int, stop: int) -> Tensor:
        return self(inputs) if stop - start == self.count else self._outputs(inputs, range(start, stop))

    def summed(self, inputs: Inputs, terms: Terms) -> Rows:
        if type(self).forward is not NetworkDraws.forward:
            return super().summed(inputs, terms)
        parts = self._run(inputs, lambda groups: add_rows(map(terms, groups)), range(self.count))
        return parts[0] if len(parts) == 1 else join_rows(parts)

    def plain(self, inputs: Inputs) -> Tensor:
        if torch.compiler.is_exporting():
            return self.base(inputs)
        return self.base.architecture.differentiate(lambda: self.base(self.laid_out(inputs)), inputs)

    def laid_out(self, inputs: Inputs) -> Inputs:
        """The same ``inputs``, in the memory layout that runs fastest."""
        if self.plan.get("channels_last") and self.base.reference.is_cpu:
            return map_tensors(channels_last, inputs)
        return inputs

    @torch.no_grad()
    def prepare(self, inputs: Inputs) -> None:
        """Takes each faster way that runs and gives the plain loop's result.

        The layers before the first difference run once. Channels-last about halves a CNN's time on a CPU.
        """
        architecture = self.base.architecture
        inputs = architecture.batch(inputs).sample(2)
        device = self.base.reference.device
        first_draw = {name: tensor[0].to(device) for name, tensor in self._overrides.as_dict().items()}
        probed = range(min(2, self.count))
        with architecture.evaluating(exact=True):
            expected = self._loop(inputs, probed)
            with (meter := Meter(first_draw.values())).watching(architecture):
                self._one(inputs, self._indices()[0], first_draw, meter.touch)
            once = meter.shared_layers() if self.count > 1 else []

            def run_sharing() -> Tensor:
                return torch.cat(list(self._groups(inputs, False, 1, once, probed)))

            shares = bool(once) and _agrees(run_sharing, expected, torch.equal)
            # Vectorised convolution weights are slower than a loop.
            worthwhile = self.count > 1 and all(tensor.ndim < 3 for tensor in first_draw.values())
            fits = not self._overrides.on_host
            vectorise = worthwhile and fits and _agrees(lambda: self._map(inputs, slice(2)), expected)

            def run_channels_last() -> Tensor:
                turned = map_tensors(channels_last, inputs)
                return self._map(turned, slice(2)) if vectorise else self._loop(turned, probed)

            has_images = any(tensor.ndim == 4 for tensor in tensors_in(inputs)[:1])
            turn = has_images and _agrees(run_channels_last, expected)
        size = _size(inputs)
        shared_passes = 1 if vectorise or shares else self.count
        loop_repeats_little = 4 * meter.shared < meter.separate
        self.plan = {
            "vectorise": vectorise,
            "channels_last": turn,
            "once": once if shares else [],
            "widest": meter.widest / size,
            "widest_shared": meter.widest_shared / size,
            "separate": meter.separate / size if loop_repeats_little else 0,
            "mostly_separate": 2 * meter.shared <= self.count * meter.separate,
            "footprint": (meter.shared * shared_passes + meter.separate * self.count) // expected.shape[1],
        }

    @property
    def footprint(self) -> int:
        return self.plan.get("footprint", 0)

    def all_weights(self) -> Iterator[Tensor]:
        yield from self.base.weights.values()
        for stacked in self._overrides.as_dict().values():
            yield from stacked

    def arguments(self) -> dict[str, Any]:
        return {
            "network": self.base,
            "count": self.count,
            "overrides": self._overrides.as_dict(),
            "noise": self.noise,
            "plan": self.plan,
        }

    def _outputs(self, inputs: Inputs, draws: range) -> Tensor:
        return _join(self._run(inputs, lambda groups: _join(list(groups), 0), draws), 1)

    def _indices(self) -> Tensor:
        return torch.arange(self.count, device=self.base.reference.device)

    def _one(
        self, inputs: Inputs, draw: Tensor, overrides: dict[str, Tensor], touched: Callable[[], None] = lambda: None
    ) -> Tensor:
        architecture = self.base.architecture
        with self.noise.applied_to(inputs, architecture, draw, touched) if self.noise else nullcontext():
            return architecture.call(self.base.weights | overrides, inputs)

    def _loop(self, inputs: Inputs, draws: Iterable[int]) -> Tensor:
        indices = self._indices()
        outputs = []
        for draw in draws:
            own = {name: tensor[draw] for name, tensor in self._overrides.as_dict().items()}
            with visiting(own, indices.device) as overrides:
                outputs.append(self._one(inputs, indices[draw], overrides))
        return outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)

    def _map(self, inputs: Inputs, draws: slice) -> Tensor:
        overrides = {name: tensor[draws] for name, tensor in self._overrides.as_dict().items()}
        return torch.vmap(lambda draw, own: self._one(inputs, draw, own))(self._indices()[draws], overrides)

    def _groups(self, inputs: Inputs, vectorise: bool, size: int, once: list[str], draws: range) -> Iterator[Tensor]:
        """The outputs of these draws, ``size`` at a time if vectorised, and else one at a time."""
        size = size if vectorise else 1
        with running_once(self.base.architecture, once if size < len(draws) else []) as begin_pass:
            for start in draws[::size]:
                begin_pass()
                group = slice(start, min(start + size, draws.stop))
                yield self._map(inputs, group) if vectorise else self._loop(inputs, [start])

    def _run[T](self, inputs: Inputs, gather: Callable[[Iterator[Tensor]], T], draws: range) -> list[T]:
        """What ``gather`` makes of the groups of draws, for each run of rows."""
        architecture = self.base.architecture
        once = self.plan.get("once", [])
        self.base.check_shared_weights()

        def run() -> list[T]:
            parts, vectorise, size = self._chunks(self.laid_out(inputs))
            return [gather(self._groups(part, vectorise, size, once, draws)) for part in parts]

        with architecture.evaluating(exact=True):
            if torch.compiler.is_exporting():
                return [gather(self._groups(inputs, self.plan["vectorise"], self.count, once, draws))]
            return architecture.differentiate(run, inputs)

    def _chunks(self, inputs: Inputs) -> tuple[list[Inputs], bool, int]:
        """Bounds memory: the runs of rows, whether to vectorise, and over how many draws. A graph is a single run."""
        batch = self.base.architecture.batch(inputs)
        on_cpu = self.base.reference.is_cpu
        size = _size(inputs)
        units = max(1, len(batch)) if batch.cuttable else 1
        loop_is_faster = on_cpu and self.plan.get("separate", 0) * size >= LOOP_FROM
        vectorise = self.plan["vectorise"] and not loop_is_faster

        def fitting(widest: str) -> int:
            limit = ACTIVATION_LIMIT["cpu" if on_cpu else "accelerator"]
            return max(1, int(limit / max(1, self.plan.get(widest, 0) * size / units)))

        pairs = fitting("widest")  # of a row and a draw
        if vectorise:
            # Rows are split before draws, since a group of draws shares more than the next one does.
            rows = min(fitting("widest_shared"), max(1, pairs // self.count))
        elif on_cpu:
            rows = min(fitting("widest_shared"), pairs)
        else:
            rows = units  # it fitted in training, and waiting weights should move only once
        parts = [inputs] if rows >= units else [take_rows(inputs, span) for span in batch.spans(rows)]
        return parts, vectorise, pairs


def ladder(count: int) -> list[int]:
    """1, 2, 3, 4, 6, 9 and so on, up to ``count``."""
    steps = [1]
    while steps[-1] < count:
        steps.append(min(count, max(steps[-1] + 1, steps[-1] * 3 // 2)))
    return steps


def fastest_layout(network: Network, inputs: Inputs) -> Callable[[Inputs], Inputs]:
    """A function that lays inputs out as ``network`` runs them fastest, for methods that run it themselves."""
    plain = NetworkDraws(network)
    plain.prepare(inputs)
    return plain.laid_out


def _size(inputs: Inputs) -> int:
    """The numbers in the first input, to which activations are taken to be in proportion."""
    return max(1, sum(tensor.numel() for tensor in tensors_in(inputs)[:1]))


def _agrees(attempt: Callable[[], Tensor], expected: Tensor, same: Callable[..., bool] = nearly_equal) -> bool:
    try:
        return same(attempt(), expected)
    except CALL_ERRORS as error:
        log.debug("A faster way to run the draws fails: %s", error)
        return False


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
