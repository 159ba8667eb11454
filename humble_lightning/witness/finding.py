"""Decides which call of the module gives what its step scores, or stops with the line to add."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from humble_lightning.core.adapter import STAGES, Adapter
from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.randomness import probing
from humble_lightning.core.task import Task
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Path, pick, walk
from humble_lightning.errors import HumbleError
from humble_lightning.tasks import task_for, tasks_for
from humble_lightning.witness.origins import Origin, Sample, Scoring
from humble_lightning.witness.routes import Replay, Route
from humble_lightning.witness.selection import ignored_label, mask_key, part_of
from humble_lightning.witness.source import adapter_line, key_of
from humble_lightning.witness.trace import Trace


@dataclass(frozen=True)
class Finding:
    """What a project predicts.

    Attributes:
        adapter: The declared one, with what the step showed where that departs from the conventions.
        checked: Whether it was seen to give what the step scores.
        own_modes: Whether it does so only with the layers that the project leaves in training mode.
        last_layer: The layer whose result, in a step that calls it once, is the prediction itself.
    """

    adapter: Adapter
    checked: bool = False
    own_modes: bool = False
    last_layer: nn.Module | None = None

    def summary(self, module: nn.Module) -> dict[str, Any]:
        """A ``description`` in one sentence, and whether it was ``checked``."""
        adapter = self.adapter
        task = task_for(adapter)
        shown = {name: value for name, value in adapter.settings().items() if name not in ("task", "output_kind")}
        if shown.get("ignore_index") == IGNORED:  # torch's default
            del shown["ignore_index"]
        settings = [f"{name}={_in_words(value)}" for name, value in shown.items()]
        details = f", with {', '.join(settings)}" if settings else ""
        description = f"{type(module).__name__} gives {task.output} for {task.kind}{details}."
        return {"description": description, "checked": self.checked}


def declared_by(module: nn.Module, adapter: Adapter) -> Adapter:
    """``adapter``, with the kind of output that the module itself declares. A declared mask holds for every stage."""
    if not isinstance(adapter.mask, dict | None):
        adapter = dataclasses.replace(adapter, mask=dict.fromkeys(STAGES, adapter.mask))
    return adapter.filled(output_kind=getattr(module, "output_kind", None))


@torch.no_grad()
def by_shapes(module: nn.Module, adapter: Adapter, batch: Any) -> Adapter:
    """Where no step tells and a row has several labels, the first task that takes such outputs and targets."""
    if adapter.task is not None:
        return adapter
    with suppress(*CALL_ERRORS):
        inputs, target = adapter.split(batch, module)
        if isinstance(target, Tensor) and target.shape[1:].numel() > 1:
            architecture = Architecture(module, adapter)
            with architecture.evaluating(), probing(module, target.device):
                outputs = architecture.call({}, inputs)
            return adapter.filled(task=next((t.kind for t in tasks_for(adapter) if t.takes(outputs, target)), None))
    return adapter


def witness[T](
    module: nn.Module,
    declared: Adapter,
    batch: Any,
    step: Callable[[], T],
    earlier: Callable[[Any], Finding | None] = lambda batch: None,
    allow_own_modes: bool = True,
) -> tuple[T, Finding]:
    """Runs one step on ``batch``, and finds what it predicts.

    Args:
        module: The project's module.
        declared: What the user has set. It wins, and is checked.
        batch: What ``step`` will work on.
        step: The step, ready to call.
        earlier: Gives what another of the module's steps shows on the batch, for the case that this one scores nothing.
        allow_own_modes: Whether layers that the project has left in training mode may stay so.

    Returns:
        The step's own result, and the finding.

    Raises:
        HumbleError: If no part of any call's result is what the step scores. It holds the line to add.
    """
    declared = declared_by(module, declared)
    if not declared.check:
        return step(), Finding(declared)
    trace = Trace(getattr(module, "_orig_mod", module))
    trace.add_batch(batch)
    replay = Replay(trace, declared, batch)
    with trace.watching():
        result = step()
    with torch.no_grad():
        return result, _Inquiry(trace, replay, earlier).conclude(allow_own_modes)


@dataclass(frozen=True, eq=False)
class _Answer:
    route: Route
    task: Task
    explained: list[Scoring]

    def fit(self, target: Any) -> tuple[int, bool, bool]:
        """How much it explains; then whether the kind of loss speaks for its task, and whether the shapes do."""
        if not self.explained:
            return 0, False, False
        binary = any(each.scored.binary for each in self.explained)
        return len(self.explained), binary == self.task.independent, self.task.takes(self.route.outputs, target)


class _Inquiry:
    def __init__(self, trace: Trace, replay: Replay, earlier: Callable[[Any], Finding | None]) -> None:
        self.trace = trace
        self.replay = replay
        self.declared = replay.declared
        self.earlier = earlier
        self.name = type(trace.module).__name__
        # Copied, since each replay adds its own.
        self.calls = sorted((pair for pair in trace.calls if pair[1].weights), key=lambda pair: pair[0].depth)
        self.samples = list(trace.samples)
        self.last_result = trace.last_result
        # A prediction that was made from its own target is not what would be deployed.
        self.scorings = [each for each in trace.scorings if each.target.fields & ~each.prediction.fields]
        self.refusals: dict[str, HumbleError] = {}

    def conclude(self, allow_own_modes: bool) -> Finding:
        search = self._explain_scorings if self.scorings else self._explain_calls
        try:
            return search()
        except HumbleError:
            if not any(layer.training for layer in self.trace.module.modules()):
                raise
        self.replay.keep_modes = True
        finding = dataclasses.replace(search(), own_modes=True)
        if not allow_own_modes:
            raise HumbleError(
                f"{self.name}'s step runs with some layers in training mode, where they compute something else, and a "
                "Predictor runs all in evaluation mode. Use a step that does too, such as the test step, or pass "
                "adapter=Adapter(check=False)."
            )
        return finding

    def _explain_scorings(self) -> Finding:
        path, target = self._target()
        on_target = [each for each in self.scorings if _same_target(each, target, self._bit(path))]
        answers = []
        unexplained = list(on_target)
        for adapter in self._candidates(on_target, path):
            for answer in self._answers(adapter, on_target, path, target):
                answers.append(answer)
                unexplained = [each for each in unexplained if each not in answer.explained]
            if not unexplained:
                break
        for is_loss in (False, True):
            alike = [each for each in on_target if each.is_loss == is_loss]
            if alike and all(each in unexplained for each in alike):
                self._stop(alike[0], path)
        if not answers:
            rescaled = [each for each in self.scorings if each.target.fields & self._bit(path)]
            self._stop((rescaled or self.scorings)[0], None)
        best = self._best(answers)
        found: dict[str, Any] = {
            "task": best.task.kind,
            "output_kind": best.task.output,
            "ignore_index": best.task.ignore_index,
        }
        if self.declared.mask is None:
            found["mask"] = mask_key(best.explained, self.trace, self.replay.batch, target, self._bit(path))
        adapter = best.route.adapter.filled(**found)
        if path is not None and (adapter.inputs is not None or self._usual_target(adapter) is not target):
            adapter = adapter.filled(target=key_of(path))
        return Finding(adapter, checked=True, last_layer=best.route.last_layer)

    def _target(self) -> tuple[Path | None, Any]:
        """Where the batch holds the target, and its values. A declared function has no place."""
        batch = self.replay.batch
        usual = self._usual_target(self.declared)
        usual_path = next((path for path, part in walk(batch) if part is usual and usual is not None), None)
        if self.declared.target is not None:
            if usual is None:
                raise HumbleError(f"The adapter's target is {self.declared.target!r}, which the batch lacks.")
            return usual_path, usual
        paths = self._targets_of(self.scorings)
        if usual_path in paths:
            return usual_path, usual
        paths = self._targets_of([each for each in self.scorings if not each.is_loss]) or paths
        if len(paths) > 1:
            keys = list(map(key_of, paths))
            raise HumbleError(
                f"{self.name}'s step scores several targets, {keys}. Give the monitor the one to measure: "
                f"adapter=Adapter(target={keys[0]!r})"
            )
        return paths[0], pick(batch, paths[0])

    def _targets_of(self, scorings: list[Scoring]) -> list[Path]:
        masks = [each.target.fields & ~each.prediction.fields for each in scorings]
        return list(dict.fromkeys(path for mask in masks for path in self.trace.paths_of(mask)))

    def _usual_target(self, adapter: Adapter) -> Any:
        if callable(adapter.target):
            return adapter.target(self.replay.batch)
        with suppress(HumbleError, LookupError):
            key = adapter.target_key(self.replay.batch, self.trace.module)
            return None if key is None else pick(self.replay.batch, key)
        return None

    def _bit(self, path: Path | None) -> int:
        return 0 if path is None else 1 << self.trace.paths.index(path)

    def _candidates(self, scorings: list[Scoring], target: Path | None) -> Iterator[Adapter]:
        def could_give_one(origin: Origin) -> bool:
            return any(not each.prediction.weights & ~origin.weights for each in scorings)

        return self.replay.candidates([call for call, origin in self.calls if could_give_one(origin)], target)

    def _answers(self, adapter: Adapter, scorings: list[Scoring], path: Path | None, target: Any) -> Iterator[_Answer]:
        settings = self.declared.filled(ignore_index=ignored_label(scorings, target, self._bit(path)))
        for route in self.replay.routes(adapter):
            if route.origin.fields & self._bit(path):
                continue
            possible = [each for each in scorings if self._same_sources(route, each, self._bit(path))]
            answers = [
                _Answer(route, task, [each for each in possible if self._explains(task, route, each, target)])
                for task in tasks_for(settings)
                if task.paired == route.paired
            ]
            best = max(answers, key=lambda answer: answer.fit(target), default=None)
            if best is not None and best.explained:
                yield best

    def _same_sources(self, route: Route, scoring: Scoring, target: int) -> bool:
        """Equal values do not suffice: an average of the weights starts as their copy, and a mask may be all ones."""
        theirs = scoring.prediction
        own = route.origin
        same_weights = not theirs.weights & ~own.weights and (route.paired or own.weights == theirs.weights)
        needed = theirs.fields if self.declared.inputs is not None else theirs.fields | theirs.given
        return same_weights and not needed & ~target & ~own.given

    def _explains(self, task: Task, route: Route, scoring: Scoring, target: Any) -> bool:
        scored = scoring.scored
        if self.declared.output_kind and not task.paired:
            scored = dataclasses.replace(scored, variance=None)
        outputs = route.outputs
        if isinstance(target, Tensor) and target.shape[:1] in ((), (1,)):  # one row may have lost its axis
            outputs = outputs.reshape(1, -1) if outputs.ndim < 2 else outputs
            target = torch.atleast_1d(target)
        if (selection := scoring.selection) is not None and (part := part_of(selection, target)) is not None:
            if outputs.shape[:1] != target.shape[:1]:
                return False
            if part.rows is not None and selection.applied:
                outputs = outputs[part.rows]
                target = target[part.rows]
            else:
                mask = part.positions if part.rows is None else part.rows
                target = Batch(None, target, size=len(target)).masked(mask)[0].target  # type: ignore[arg-type]
                scored = dataclasses.replace(scored, counted=part.positions if selection.applied else None)
        try:
            explained = task.explains(outputs, target, scored)
            task.check_outputs(outputs, route.squashed)
            return explained
        except HumbleError as error:
            if scored.values.numel() == outputs.numel() and nearly_equal(scored.values.flatten(), outputs.flatten()):
                self.refusals.setdefault(task.kind, error)
            return False

    def _best(self, answers: list[_Answer]) -> _Answer:
        """What the step's metrics measure, since a loss may have auxiliary terms; then the usual one."""

        def merit(answer: _Answer) -> tuple[bool, bool]:
            return any(not each.is_loss for each in answer.explained), answer.route.named

        # An answer that explains a part of what another does is the same prediction, seen less fully.
        whole = [a for a in answers if not any(set(a.explained) < set(b.explained) for b in answers)]
        leaders = [answer for answer in whole if merit(answer) == max(map(merit, whole))]
        rivals = [answer for answer in leaders if set(answer.explained).isdisjoint(leaders[0].explained)]
        if rivals:
            choices = [_settings_line(self._spelled_out(answer, answers)) for answer in (leaders[0], rivals[0])]
            raise HumbleError(
                f"{self.name}'s step scores several predictions alike. Give the monitor the one to measure: "
                f"{' or '.join(choices)}"
            )
        return leaders[0]

    def _spelled_out(self, answer: _Answer, answers: list[_Answer]) -> Adapter:
        same = [other.route.adapter for other in answers if other.explained == answer.explained]
        return next((adapter for adapter in same if adapter.output is not None), same[0])

    def _explain_calls(self) -> Finding:
        """With nothing scored, a call is right if its last layer gives what that layer gave in the step."""
        earlier = self.earlier(self.replay.batch)
        if not self.calls:
            return earlier or Finding(by_shapes(self.trace.module, self.declared, self.replay.batch))
        usual = self._usual_target(self.declared)
        target = next((path for path, part in walk(self.replay.batch) if part is usual and usual is not None), None)
        outermost = [(call, origin) for call, origin in self.calls if not call.depth]
        known = [earlier.adapter] if earlier else []
        for adapter in (*known, *self.replay.candidates([outermost[-1][0]] if outermost else [], target)):
            for route in self.replay.routes(adapter)[:1]:
                if route.last_sample is not None and self._was_seen(route.last_sample):
                    adapter = by_shapes(self.trace.module, adapter, self.replay.batch)
                    return Finding(adapter, last_layer=route.last_layer)
        self._stop_at_call(target)

    def _was_seen(self, sample: Sample) -> bool:
        return any(seen.layer is sample.layer and nearly_equal(sample.values, seen.values) for seen in self.samples)

    def _stop(self, scoring: Scoring, path: Path | None) -> NoReturn:
        if self.refusals:  # the step scores a plain result, which no task can take
            raise HumbleError("\n".join(f"As {kind}: {error}" for kind, error in self.refusals.items()))
        paired = scoring.variance is not None
        predictions = [scoring.prediction, scoring.variance] if scoring.variance else [scoring.prediction]
        target = scoring.target if path is None else path
        line = adapter_line(predictions, target, self.replay.batch, output_kind="mean_var" if paired else None)
        self._raise("scores a prediction or a target that no plain call of its network gives for the batch", line)

    def _stop_at_call(self, target: Path | None) -> NoReturn:
        line = adapter_line([self.last_result], target, self.replay.batch)
        self._raise("feeds the network other inputs than the batch holds, or runs other weights", line)

    def _raise(self, fault: str, line: str) -> NoReturn:
        error = self.replay.error
        failure = f" The declared or usual call failed: {str(error)[:200]}" if error else ""
        raise HumbleError(
            f"{self.name}'s step {fault}, so the figures would not be the step's. Give the monitor this line:\n\n"
            f"    {line}\n\nIf the difference is meant, add check=False to the adapter.{failure}"
        )


def _in_words(setting: Any) -> str:
    if callable(setting):
        return "a function"
    return "the whole batch" if setting == () else repr(setting)


def _settings_line(adapter: Adapter) -> str:
    settings = [f"{name}={value!r}" for name, value in adapter.settings().items() if not callable(value)]
    return f"adapter=Adapter({', '.join(settings)})"


def _same_target(scoring: Scoring, target: Any, field: int) -> bool:
    """Whether the step scored against these values, in any shape or type, or as one-hot rows."""
    theirs = scoring.scored.target
    if not isinstance(target, Tensor) or (field and not scoring.target.fields & field):
        return False
    if (part := part_of(scoring.selection, target)) is None:
        return False
    if scoring.selection is not None:
        index = part.positions if part.rows is None else part.rows
        if not scoring.selection.applied and theirs.numel() == target.numel():
            theirs = theirs.reshape(target.shape)[index]
        target = target[index]
    theirs = theirs.cpu()
    target = target.cpu()
    if theirs.numel() == target.numel():
        return torch.allclose(theirs.flatten().double().nan_to_num(), target.flatten().double().nan_to_num(), 1e-2)
    if scoring.scored.expects == "ranks":  # a top-k accuracy repeats it
        return torch.equal(theirs.unique().double(), target.unique().double())
    labels, one_hot = sorted((theirs, target), key=Tensor.numel)
    if one_hot.ndim < 2 or one_hot[:, 0].numel() != labels.numel():
        return False
    return torch.equal(one_hot.float().argmax(1).flatten(), labels.flatten().long())
