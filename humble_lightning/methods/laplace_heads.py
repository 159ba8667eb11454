"""The last layer and its curvature, for each likelihood."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.devices import in_float64
from humble_lightning.core.features import is_linear
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.network import Network
from humble_lightning.core.task import Task
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError
from humble_lightning.methods.laplace import PRIORS, Head, LastLayerNoise, Pass
from humble_lightning.tasks.probabilities import draw_log_probs, log_probs_of

# With more outputs than this, only the diagonal of G is kept.
FULL_CURVATURE_LIMIT = 256
#: The most positions of one batch that are read, and of all batches that the prior is chosen on.
BATCH_POSITIONS = 2048
TUNING_POSITIONS = 32_768
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {2: F.conv2d, 3: F.conv3d}


class _LogitHead(Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        _, logits, outputs = self.run(inputs)
        if logits.ndim != 2:
            return False
        own = draw_log_probs(logits[None, : len(outputs)])
        return nearly_equal(own.exp(), draw_log_probs(outputs[None], self.task.output).exp())

    @torch.no_grad()
    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        moments = curvature = torch.zeros((), dtype=torch.float64)
        rows = 0
        for batch in batches:
            features, logits = self._features_and_logits(batch)
            probs = in_float64(draw_log_probs(logits[None])[0, :, -logits.shape[1] :]).exp()
            curvature = curvature + _softmax_curvature(probs)
            moments = moments + in_float64(features.T @ features)
            rows += len(features)
        return moments.cpu() / rows, curvature.cpu() / rows

    @torch.no_grad()
    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The one with the least NLL on the tuning rows; among equals, the strongest."""
        losses = dict.fromkeys(reversed(PRIORS), 0.0)
        for batch in tuning():
            features, logits = self._features_and_logits(batch)
            target = self.task.targets(batch.select(batch.target), {"log_probs": draw_log_probs(logits[None])[0]})
            for prior in losses:
                noise.set_prior(prior)
                logs = draw_log_probs(logits + noise.offsets(noise.variances(features), noise.normals[:, None]))
                losses[prior] -= float(logs[:, torch.arange(len(target)), target].logsumexp(0).nansum())
        return min(losses, key=losses.__getitem__)

    def _features_and_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features, logits, _ = self.run(batch.inputs)
        return batch.select((features, logits[: len(features)]))


class _PositionHead(Head):
    """A Linear layer or a convolution whose outputs are the logits, perhaps before they are resized.

    A row's pixels or tokens err together, so they count as one observation. Each of its labels counts for itself.
    """

    def gives_prediction(self, inputs: Inputs) -> bool:
        """Whether an offset on each of the layer's outputs arrives unchanged."""
        plain = self.run(inputs)
        before = self._logits(plain.outputs.detach())
        offset = torch.linspace(1, 2, len(self.layer.weight)).to(plain.layer_outputs)
        on_grid = self._space > 0 and plain.layer_outputs.ndim == before.ndim
        if before.shape[1] != len(offset) or not (on_grid or plain.layer_outputs.numel() >= before.numel()):
            return False
        after = self._logits(self.run(inputs, offset.reshape(-1, *[1] * self._space)).outputs.detach())
        missing = (after - before).movedim(1, -1) - offset
        if not self._is_binary:
            missing = missing - missing.mean(-1, keepdim=True)
        return bool(missing.abs().flatten(0, -2).median(0).values.max() < 0.1)

    @torch.no_grad()
    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        moments = curvature = torch.zeros((), dtype=torch.float64)
        positions = 0
        for features, logits, target in map(self._labelled_positions, batches):
            if self._is_binary:
                probs = in_float64(logits.sigmoid().where(target != IGNORED, 0))
                curvature = curvature + (probs * (1 - probs)).sum(0)
            else:
                curvature = curvature + _softmax_curvature(in_float64(logits.softmax(1)))
            moments = moments + in_float64(features.T @ features)
            positions += len(features)
        return moments.cpu() / positions, curvature.cpu() / positions

    @torch.no_grad()
    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The one with the least NLL on the tuning rows; among equals, the strongest."""
        losses = dict.fromkeys(reversed(PRIORS), 0.0)
        positions = 0
        for features, logits, target in map(self._labelled_positions, tuning()):
            for prior in losses:
                noise.set_prior(prior)
                drawn = logits + noise.offsets(noise.variances(features), noise.normals[:, None])
                if self._is_binary:
                    logs = F.logsigmoid(drawn * (2 * target - 1))[:, target != IGNORED]
                else:
                    logs = drawn.log_softmax(2).take_along_dim(target[None], dim=2)
                losses[prior] -= float(logs.logsumexp(0).nansum())
            if (positions := positions + len(features)) >= TUNING_POSITIONS:
                break
        return min(losses, key=losses.__getitem__)

    @property
    def _space(self) -> int:
        return self.layer.weight.ndim - 2

    @property
    def _is_binary(self) -> bool:
        return self.task.independent or len(self.layer.weight) == 1

    def _logits(self, outputs: Tensor) -> Tensor:
        """``(rows, the layer's outputs, *positions)``."""
        values = self.task.classes_second(outputs)
        logs = log_probs_of(values, self.task.output)
        if values.shape[1] > 1:
            return logs
        return logs[:, 1] - logs[:, 0] if self.task.independent else logs[:, 1:] - logs[:, :1]

    def _labelled_positions(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Of some positions that have a label: the layer's inputs, its outputs, and the target, each with two axes."""
        features, logits, outputs = (part.detach() for part in self.run(batch.inputs))
        target = self.task.targets(batch.target, {"log_probs": self.task.classes_second(outputs)})
        target = target if self.task.independent else target[:, None]
        logits = logits[: len(outputs)].float()
        if self._space:
            target = F.interpolate(target.float(), logits.shape[2:], mode="nearest-exact").long()
            features = self._patches(features).movedim(1, -1)
            logits = logits.movedim(1, -1)
        features, logits, target = batch.select((features, logits, target.movedim(1, -1)))
        places = (target != IGNORED).any(-1).nonzero()
        if len(places) > BATCH_POSITIONS:
            places = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:BATCH_POSITIONS]]
        index = tuple(places.T)
        return features[index], logits[index], target[index]

    def _patches(self, features: Tensor) -> Tensor:
        """All that the kernel sees at each position, in the order of its weights."""
        layer = self.layer
        size = layer.weight[0, 0].numel()
        kernels = torch.eye(size).to(features).reshape(size, 1, *layer.kernel_size)
        kernels = torch.cat([kernels] * layer.in_channels)
        settings = (layer.stride, layer.padding, layer.dilation, layer.in_channels)
        return _CONVOLUTIONS[self._space](features, kernels, None, *settings)


class _MeanHead(Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        run = self.run(inputs)
        return run.layer_outputs.ndim == 2 and run.outputs.requires_grad and bool(self._jacobian(run).any())

    @torch.no_grad()
    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        moments = curvature = squares = torch.zeros((), dtype=torch.float64)
        rows = 0
        for batch in batches:
            run = self.run(batch.inputs)
            mean, variance = (part[0] for part in self.task.gaussians(run.outputs[None]))
            errors = self.task.targets(batch.target, {"mean": mean}) - mean
            precision = 1 / in_float64(variance if self.task.paired else torch.ones_like(mean))
            parts = (run.features, in_float64(self._jacobian(run)), precision, in_float64(errors))
            features, jacobian, precision, errors = batch.select(parts)
            curvature = curvature + torch.einsum("rti,rt,rtj->tij", jacobian, precision, jacobian)
            squares = squares + errors.square().sum(0)
            moments = moments + in_float64(features.T @ features)
            rows += len(features)
        if not self.task.paired:
            curvature = curvature / (squares / rows).clamp(min=1e-12)[:, None, None]
        return moments.cpu() / rows, curvature.sum(0).cpu() / rows

    def varied(self, curvature: Tensor) -> Tensor:
        """An output that the likelihood of the mean does not constrain, such as a variance, stays as trained."""
        return curvature > 1e-9 * curvature.max()

    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The one with the greatest marginal likelihood, which needs no held-out rows."""
        active = noise.normals.any(0)
        moments = torch.cat([noise.moments, noise.moments.new_ones(int(noise.bias))])
        eigenvalues = in_float64(noise.curvature[active, None] * moments)
        trained = [self.network.weights[f"{self.name}.{part}"] for part, _ in self.layer.named_parameters()]
        weights = torch.cat([weight.reshape(len(active), -1) for weight in trained], dim=1).float()
        assert noise.output_basis is not None
        length = float((noise.output_basis.T @ weights)[active].square().sum())
        return max(PRIORS, key=lambda prior: -prior * length - float((eigenvalues / prior).log1p().sum()))

    def _jacobian(self, run: Pass) -> Tensor:
        """Of the means in the layer's outputs: ``(rows, targets, outputs)``."""
        with differentiating():
            means = self.task.gaussians(run.outputs[None])[0][0].sum(0)
            gradients = [
                torch.autograd.grad(mean, run.layer_outputs, retain_graph=True, materialize_grads=True)[0]
                for mean in means
            ]
        return torch.stack(gradients, dim=1)[: len(run.outputs)]


_HEADS: dict[str, type[Head]] = {
    "categorical": _LogitHead,
    "categorical at positions": _PositionHead,
    "gaussian": _MeanHead,
}


def _softmax_curvature(probs: Tensor) -> Tensor:
    """Summed over the rows of ``(rows, classes)``."""
    if probs.shape[1] > FULL_CURVATURE_LIMIT:
        return (probs * (1 - probs)).sum(0)
    return probs.sum(0).diag() - probs.T @ probs


def find_head(network: Network, task: Task, inputs: Inputs, name: str | None = None) -> Head:
    """The layer called ``name``, or else the last Linear layer or convolution to run that gives the prediction."""
    if task.likelihood not in _HEADS:
        raise HumbleError(f"Laplace has no curvature for the task {task.kind}. Use another method.")
    architecture = network.architecture
    inputs = architecture.batch(inputs).sample(8)
    layers = architecture.layers()
    order = architecture.layers_in_call_order(inputs)
    linear = [each for each in order if is_linear(layers[each]) and order.count(each) == 1]
    for candidate in reversed(linear):
        if name in (None, candidate):
            head = _HEADS[task.likelihood](network, task, candidate, inputs)
            if head.gives_prediction(inputs):
                return head
    outcome = "and found none" if name is None else f"which {name} is not"
    raise HumbleError(
        f"Laplace needs a Linear layer that runs once and gives the prediction, {outcome}. For masks, a convolution "
        f"will do. Name it with Laplace(layer=...), or use another method. The last such layers are {linear[-10:]}."
    )
