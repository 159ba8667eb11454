"""Deep ensembles (Lakshminarayanan et al., 2017), with all members training at the same time."""

import math
import statistics
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from humble_lightning.callbacks.ensemble_curves import validated
from humble_lightning.callbacks.method import Context, Method, check_methods_present, compose, methods_of
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.core.plain import plain
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.union import unite
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.files import existing, read_tensors
from humble_lightning.report import dashboard
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader
from humble_lightning.trainer.ranks import gather
from humble_lightning.trainer.witnessing import Declarations, probe_in_fit
from humble_lightning.workers.placement import granted_devices, hosted, member_seeds
from humble_lightning.workers.plan import plan_fit
from humble_lightning.workers.pool import MemberError, WorkerPool, worker_context
from humble_lightning.workers.weights import SHARED, EvaluatedWeights, FrozenWeights
from humble_lightning.workers.worker import START, Position, check_finite


class DeepEnsemble(Method):
    """Member 0 is your module in your Trainer, and decides when to stop. Each other one trains in its own process.

    Args:
        members: The number of members, your own module among them.
        checkpoints: Those of separate fits, to make an ensemble of without training.
        reinit: What is fresh in a member. ``auto`` calls the module's own ``reset_parameters`` if it has one; else it
            renews the last layer and every layer that is untrained. ``last`` renews the last only, and ``all`` every
            trainable layer.
        callbacks: Callbacks for the other members, besides this package's methods and those of Lightning's
            own that change training.
        devices: GPU indices or device names to spread the members over. The Trainer's own by default.
        threads: CPU threads for each member. An equal share by default.
        seed: What the members' seeds derive from. The run's own seed by default.
    """

    role = "ensemble"
    trains = True

    def __init__(
        self,
        members: int = 5,
        checkpoints: list[str | Path] | None = None,
        reinit: Literal["auto", "last", "all"] = "auto",
        callbacks: list[Callback] | None = None,
        devices: list[int | str] | None = None,
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.checkpoints = plain(checkpoints)
        self.members = check_count("members", members if checkpoints is None else len(checkpoints), 2)
        self.reinit = check_choice("reinit", reinit, ("auto", "last", "all"))
        self.callbacks = list(callbacks or ())
        self.devices = granted_devices(devices or [])
        self.threads = threads if threads is None else check_count("threads", threads)
        self.seed = seed if seed is None else check_count("seed", seed, 0)
        self._pool: WorkerPool | None = None
        self.load_state(None)

    def draws(self, network: Network, context: Context) -> Draws:
        if self.checkpoints is None:
            self._check_states()
            members = [(network, context.inner)]
            states: Iterable[dict[str, Any]] = self.states.values()
        else:
            members = []
            states = (read_tensors(path, "checkpoint") for path in self.checkpoints)
        for state in states:
            check_methods_present(state, context.inner)
            methods = [method.with_state_of(state) for method in context.inner]
            # Built on the member before, so that weights that all have in common are kept once.
            like = members[-1][0] if members and self.checkpoints else network
            members.append((like.with_state(_evaluated_weights(state, network, context.swapped)), methods))
        _check_members([member for member, _ in members])
        return unite([compose(methods, member, context) for member, methods in members])

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any] | None:
        # After an exception the latest complete states stand; on resuming, those members catch up.
        if self._pool and not trainer.interrupted:
            self._collect_states(trainer)
        if not self.seeds:
            return None
        states = self.states
        if weights_only:
            kept = ("state_dict", "callbacks", SHARED)
            states = {member: {key: state[key] for key in kept if key in state} for member, state in states.items()}
        return {"members": states, "seeds": self.seeds, "position": self._position, "members_at": self._states_at}

    def load_state(self, state: dict[str, Any] | None) -> None:
        #: Each member's seed, and each worker's Lightning checkpoint, without the weights that it shares with member 0.
        self.seeds: list[int] = state["seeds"] if state else []
        self.states: dict[int, dict[str, Any]] = state["members"] if state else {}
        self._position: Position = state["position"] if state else START
        self._states_at: Position = state["members_at"] if state else START
        if state and self.checkpoints is None and len(self.seeds) != self.members:
            raise HumbleError(
                f"The checkpoint has {len(self.seeds)} members. Set DeepEnsemble(members={len(self.seeds)})."
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        for path in self.checkpoints or ():
            existing(path, "checkpoint")
        if stage != "fit":
            return
        if self.checkpoints is not None:
            raise HumbleError("DeepEnsemble(checkpoints=...) trains nothing. Use it with trainer.test or predict.")
        internals.hear_sigterm_alone(self.undo, trainer)
        worker_context()  # its imports overlap with the rest of the set-up

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        super().on_weights_ready(trainer, module, loaded)
        if trainer.state.fn != "fit":
            return
        if not loaded and not (trainer.global_step and self.belongs_to(module)):
            self.forget()
        if (loaded or trainer.global_step) and not self.seeds:
            raise HumbleError(
                "This run resumes a fit that had no ensemble, so the other members have nothing to resume. Load the "
                "weights with load_from_checkpoint, and start a new fit without ckpt_path."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = trainer.strategy.broadcast(torch.initial_seed() if self.seed is None else self.seed)
        self.seeds = self.seeds or member_seeds(seed, self.members)
        devices = hosted(
            self.members, trainer.global_rank, trainer.world_size, trainer.strategy.root_device, self.devices
        )
        methods = [method for method in methods_of(trainer) if method.trains and method is not self]
        payload = plan_fit(trainer, pl_module, [*methods, *self.callbacks], self.reinit)
        self._stride = payload.ranks if pl_module.automatic_optimization else 1
        self._batches = self._position[1]
        threads = self.threads or max(1, torch.get_num_threads() // (len(devices) + 1))
        self.undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        self._pool = WorkerPool()
        self._frozen = FrozenWeights(pl_module)
        self._validated = False
        self.undo.callback(self._dismiss)
        with ExitStack() as undo:
            internals.remove_compilation(undo, pl_module)
            self._pool.start(payload, devices, self.seeds, self.states, threads)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        assert self._pool is not None
        self._pool.await_start()
        self._permit(trainer, self._position)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._batches = (batch_idx + 1) * self._stride
        self._permit(trainer, (trainer.current_epoch, self._batches, 0))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated = True
            self._permit(trainer, (trainer.current_epoch, self._batches, 1))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._pool is not None
        self._permit(trainer, (trainer.current_epoch, math.inf, 0))
        try:
            check_finite(pl_module)
        except HumbleError as error:
            raise MemberError(f"Ensemble member 0 failed. {error}") from None
        self._show(trainer, self._pool.ask("report"))
        if self._validated and trainer.loggers and internals.callbacks(trainer, Declarations):
            self._log_calibration(trainer)
        self._validated = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._pool is not None
        self._show(trainer, self._pool.ask("finish"))
        self._collect_states(trainer)
        self.undo.close()

    def _permit(self, trainer: Trainer, position: Position) -> None:
        if self._pool:
            self._position = position
            self._pool.tell("permit", (position, trainer.should_stop))

    def _collect_states(self, trainer: Trainer) -> None:
        assert self._pool is not None
        self.states = _from_all_ranks(trainer, self._pool.ask("checkpoint", self._frozen.unchanged()))
        self._states_at = self._position

    def _check_states(self) -> None:
        if not self.states or self._states_at != self._position:
            reason = "was saved as training broke off. Resume it first" if self.states else "is missing"
            raise HumbleError(
                f"The state of the ensemble's members {reason}. Fit with DeepEnsemble, pass the ckpt_path of such "
                "a fit, or name separate fits with DeepEnsemble(checkpoints=[...])."
            )

    def _show(self, trainer: Trainer, reports: dict[int, Any]) -> None:
        reports = _from_all_ranks(trainer, reports)
        for member, (logs, _) in reports.items():
            own = [({name: value for name, value in each.items() if name != "epoch"}, step) for each, step in logs]
            dashboard.log_member(trainer.loggers, member, own)
        shown = trainer.progress_bar_metrics
        bars = [shown, *(bar for _, bar in reports.values())]
        means = {f"mean_{name}": statistics.fmean(bar[name] for bar in bars if name in bar) for name in bars[-1]}
        shown.update(means | {"members": str(self.members)})  # type: ignore[arg-type]

    def _log_calibration(self, trainer: Trainer) -> None:
        self._collect_states(trainer)
        loader = each_loader(internals.fit_loaders(trainer, "val"))[0]
        # Where a validation is not explained the monitor has said so, and the fit goes on without these curves.
        with suppress(HumbleError), own_randomness(trainer.strategy.root_device):
            if (probe := probe_in_fit(trainer)) is None:
                return
            first = Network.snapshot(probe.architecture)
            others = [first.with_state(_evaluated_weights(state, first, False)) for state in self.states.values()]
            together, _, *apart = validated(trainer, probe.task, [first, *others], loader)
            step = max(0, trainer.global_step - 1)
            for logger in trainer.loggers:
                logger.log_metrics({f"ensemble/{name}": value for name, value in together.items()}, step)
            for member, figures in zip(self.states, apart, strict=True):
                dashboard.log_member(trainer.loggers, member, [(figures, step)])

    def _dismiss(self) -> None:
        if self._pool:
            self._pool.stop()
            del self._frozen
        self._pool = None


def _from_all_ranks(trainer: Trainer, values: Mapping[int, Any]) -> dict[int, Any]:
    return dict(sorted(ChainMap(*gather(trainer, dict(values))).items()))


def _evaluated_weights(checkpoint: dict[str, Any], network: Network, swapped: bool) -> dict[str, torch.Tensor]:
    """A member's weights in the form in which the project evaluates member 0's."""
    own = network.weights
    shared = {name: own[name] for name in checkpoint.get(SHARED, ()) if name in own}
    recorded = EvaluatedWeights().state_in(checkpoint) or {"merged": {}, "swapped": {}}
    if swapped and not recorded["swapped"]:
        raise HumbleError(
            "The project's hooks swap other weights in for this evaluation, and the ensemble's members have no such "
            "weights: a member's are taken when it validates. Fit with DeepEnsemble and swap them in for validation "
            "too, or save checkpoints that hold them as the module's own."
        )
    evaluated = recorded["merged"] | (recorded["swapped"] if swapped else {})
    return (
        shared | checkpoint.get("state_dict", checkpoint) | {name: evaluated[name] for name in evaluated if name in own}
    )


def _check_members(networks: list[Network]) -> None:
    learnt = [
        name
        for name, weight in networks[0].architecture.live_weights().items()
        if isinstance(weight, torch.nn.Parameter)
    ]
    members = [[weights[name] for name in learnt] for weights in (network.weights for network in networks)]
    for number, weights in enumerate(members):
        own = [weight for weight, first in zip(weights, members[0], strict=True) if not number or weight is not first]
        if not all(weight.isfinite().all() for weight in own):
            raise HumbleError(f"Ensemble member {number} has weights that are not finite: its training diverged.")
        for other in range(number):
            if all(map(torch.equal, weights, members[other], strict=True)):
                raise HumbleError(f"Ensemble members {other} and {number} are the same. Train each with its own seed.")
