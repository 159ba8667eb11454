"""The posterior of some of a network's weights, with the project's own training step as its likelihood."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.network import Network
from humble_lightning.core.sharing import Meter, running_once
from humble_lightning.core.trees import fields_of, map_tensors, tensors_in
from humble_lightning.errors import HumbleError
from humble_lightning.methods.hmc import Potential
from humble_lightning.trainer.sources import Sources
from humble_lightning.witness.rehearsal import muffle, step_of

MOST_ROWS = 100_000
#: Batches are joined up to this many numbers, since a small network's step costs little but its call.
JOINED_NUMBERS = 2**20


def training_set(sources: Sources) -> list[tuple[Any, int]]:
    """All training batches as the step gets them, each with its number of rows."""
    assert sources.architecture is not None
    if len(sources.training) > 1:
        raise HumbleError("HMC needs one training loader, whose batches the step takes. Pass it as training=.")
    found = []
    rows = 0
    batches = sources.transferred(sources.training[0])
    for batch in _joined(batches) if sources.architecture.traits.cuttable else batches:
        (counted,) = sources.split([batch], "train")
        found.append((batch, len(counted)))
        if (rows := rows + len(counted)) > MOST_ROWS:
            raise HumbleError(f"HMC holds at most {MOST_ROWS:,} training rows. Use SGMCMC for more.")
    return found


def with_potential[T](
    network: Network,
    names: list[str],
    batches: list[tuple[Any, int]],
    prior_precision: float,
    use: Callable[[Potential, Tensor], T],
) -> T:
    """Calls ``use`` with the potential of the named weights as one flat vector, and with their trained values.

    The module is in evaluation mode, and the layers before the first of those weights run once.
    """
    module = network.architecture.module
    step = step_of(module, "training")
    results: list[T] = []

    def backward(leaves: list[Tensor]) -> tuple[float, Tensor]:
        total = 0.0
        gradient = torch.zeros_like(start)
        for batch, rows in batches:
            loss = step(map_tensors(Tensor.clone, batch))
            loss = loss["loss"] if isinstance(loss, dict) else loss
            if loss is not None:
                parts = torch.autograd.grad(loss, leaves, materialize_grads=True)
                gradient.add_(torch.cat([part.reshape(-1) for part in parts]).cpu(), alpha=rows)
                total += rows * loss.item()
        return total, gradient

    def sample(module: Any, _: Any) -> Tensor:
        with (meter := Meter(leaves)).watching(architecture):
            step(map_tensors(Tensor.clone, batches[0][0]))
        with running_once(architecture, meter.shared_layers()) as begin_pass:

            def potential(position: Tensor) -> tuple[float, Tensor]:
                flat.copy_(position.to(flat.dtype))
                begin_pass()
                loss, gradient = backward(leaves)
                prior = prior_precision * float(position @ position) / 2
                return loss + prior, gradient.add_(position, alpha=prior_precision)

            results.append(use(potential, start))
        return flat

    architecture = Architecture(module, Adapter(forward=sample))
    with differentiating(), architecture.evaluating(exact=True), ExitStack() as undo:
        muffle(undo, module)
        weights = network.weights
        flat = torch.cat([weights[name].reshape(-1) for name in names])
        start = flat.cpu().double().clone()
        leaves = [part.detach().requires_grad_() for part in unflattened(flat, names, weights).values()]
        architecture.call(weights | dict(zip(names, leaves, strict=True)), ())
    return results[0]


def unflattened(flat: Tensor, names: list[str], like: dict[str, Tensor]) -> dict[str, Tensor]:
    """Views of the last axis, in the shapes of the named weights."""
    parts = flat.split([like[name].numel() for name in names], dim=-1)
    return {name: part.view(*flat.shape[:-1], *like[name].shape) for name, part in zip(names, parts, strict=True)}


def _joined(batches: Iterable[Any]) -> Iterator[Any]:
    run: list[Any] = []
    for batch in batches:
        is_full = bool(run) and len(run) * sum(tensor.numel() for tensor in tensors_in(batch)) > JOINED_NUMBERS
        if run and (is_full or _form(batch) is None or _form(batch) != _form(run[0])):
            yield _concatenated(run)
            run = []
        run.append(batch)
    if run:
        yield _concatenated(run)


def _form(batch: Any) -> list[torch.Size] | None:
    """The shape of a row of each part, if all parts are tensors with the same rows."""
    parts = list(fields_of(batch).values())
    if not all(isinstance(part, Tensor) and part.ndim and len(part) == len(parts[0]) for part in parts):
        return None
    return [part.shape[1:] for part in parts]


def _concatenated(run: list[Any]) -> Any:
    columns = zip(*map(tensors_in, run), strict=True)
    joined = {id(column[0]): torch.cat(column) for column in columns} if len(run) > 1 else {}
    return map_tensors(lambda tensor: joined.get(id(tensor), tensor), run[0])
