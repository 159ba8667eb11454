"""Hamiltonian Monte Carlo over all training rows, as a reference for the cheaper methods."""

import math
import statistics

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.draws import Draws, NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.plain import plain
from humble_lightning.core.trees import Inputs
from humble_lightning.core.twins import matching, used_parameters
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.methods.hmc import Chain, Potential, effective_sample_size, run_chain, split_r_hat
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, row_total
from humble_lightning.trainer.posterior import MOST_ROWS, training_set, unflattened, with_potential
from humble_lightning.trainer.witnessing import Probe

MOST_WEIGHTS = 100_000
#: The chains are judged on so many outputs, by the worst but a tenth. Weights would disagree by symmetry alone.
JUDGED_ROWS = 64
JUDGED_OUTPUTS = 1000
LARGEST_R_HAT = 1.1
LEAST_ACCEPTANCE = 0.4
LEAST_EFFECTIVE_SAMPLES = 20


class HMC(Method):
    """Samples the posterior of a small network, or of chosen layers, from its trained weights. It runs at test time.

    The likelihood is the training step's mean loss times the training rows, in evaluation mode, and the prior a
    zero-mean Gaussian on each weight.

    Args:
        samples: The number of draws, over all chains.
        prior_precision: One over the prior's variance.
        layers: Names or patterns of layers or their containers. All that are trainable by default.
        chains: How many run, one after the other.
        warmup: The trajectories of each chain that adapt its step size and are not kept.
        steps: The most leapfrog steps of a trajectory, each of which is a pass over all training rows.
        step_size: A fixed one, in place of the adaptation.
    """

    def __init__(
        self,
        samples: int = 200,
        prior_precision: float = 1.0,
        layers: list[str] | None = None,
        chains: int = 2,
        warmup: int = 150,
        steps: int = 64,
        step_size: float | None = None,
    ) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)
        self.prior_precision = check_positive("prior_precision", prior_precision)
        self.layers = [layers] if isinstance(layers, str) else plain(layers)
        self.chains = check_count("chains", chains)
        self.warmup = check_count("warmup", warmup, 0)
        self.steps = check_count("steps", steps)
        self.step_size = None if step_size is None else check_positive("step_size", step_size)

    def draws(self, network: Network, context: Context) -> Draws:
        names = self._sampled(network.architecture, context.inputs)
        length = math.ceil(self.samples / self.chains)

        def run(potential: Potential, start: Tensor) -> list[Chain]:
            if not potential(start)[1].sub(start, alpha=self.prior_precision).any():
                raise HumbleError("The training step's loss does not depend on the weights that HMC is to sample.")
            settings = (length, self.warmup, self.steps, context.generator, self.step_size)
            return [run_chain(potential, start, *settings) for _ in range(self.chains)]

        chains = with_potential(network, names, training_set(context.sources), self.prior_precision, run)
        positions = torch.cat([chain.positions for chain in chains]).to(network.reference.dtype)
        overrides = {name: each.contiguous() for name, each in unflattened(positions, names, network.weights).items()}
        self._diagnose(chains, NetworkDraws(network, len(positions), overrides), context)
        return NetworkDraws(network, self.samples, {name: each[: self.samples] for name, each in overrides.items()})

    def reads_training_rows(self, module: LightningModule) -> bool:
        return True

    def check_before_training(self, probe: Probe) -> None:
        self._sampled(probe.architecture, probe.inputs)
        loaders = each_loader(internals.fit_loaders(probe.architecture.module.trainer, "train"))  # type: ignore[arg-type]
        if len(loaders) > 1 or (row_total(loaders[0]) or 0) > MOST_ROWS:
            raise HumbleError(f"HMC takes one training loader of at most {MOST_ROWS:,} rows. Use SGMCMC instead.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not pl_module.automatic_optimization:
            raise HumbleError("HMC needs a training step that returns its loss and takes no step. Use SGMCMC instead.")

    def _sampled(self, architecture: Architecture, inputs: Inputs) -> list[str]:
        """The names of the weights."""
        weights = architecture.live_weights()
        used = used_parameters(architecture, architecture.batch(inputs).sample(2))
        names = [name for name in used if weights[name].requires_grad] if self.layers is None else []
        for pattern in self.layers or ():
            if not (matches := matching(used, pattern)):
                raise HumbleError(f"The prediction uses no layer that matches {pattern!r}. It ends in {used[-10:]}.")
            names += [name for name in matches if name not in names]
        if not 0 < (count := sum(weights[name].numel() for name in names)) <= MOST_WEIGHTS:
            raise HumbleError(
                f"HMC samples from 1 to {MOST_WEIGHTS:,} weights, and the prediction has {count:,} to sample. Choose "
                f"some with HMC(layers=[...]), such as the last, or use SGMCMC. It ends in {used[-4:]}."
            )
        return names

    def _diagnose(self, chains: list[Chain], draws: NetworkDraws, context: Context) -> None:
        figures = {
            "acceptance": sum(chain.accepted for chain in chains) / draws.count,
            "divergences": float(sum(chain.divergences for chain in chains)),
            "step_size": statistics.fmean(chain.step_size for chain in chains),
            "r_hat": math.nan,
            "effective_samples": math.nan,
        }
        if draws.count >= 4 * len(chains):
            inputs = draws.network.architecture.batch(context.inputs).sample(JUDGED_ROWS)
            outputs = draws(inputs).cpu().double()
            if context.task.likelihood == "categorical" and outputs.shape[2:].numel() > 1:
                outputs = outputs - outputs.mean(2, keepdim=True)  # a shift of all logits changes nothing
            outputs = outputs.flatten(1)[:, :: outputs[0].numel() // JUDGED_OUTPUTS + 1].unflatten(0, (len(chains), -1))
            figures["r_hat"] = float(split_r_hat(outputs).nanquantile(0.9))
            figures["effective_samples"] = float(effective_sample_size(outputs).nanquantile(0.1))
        faults = {
            f"{figures['acceptance']:.0%} of the proposals were accepted": figures["acceptance"] < LEAST_ACCEPTANCE,
            f"{figures['divergences']:.0f} trajectories diverged": figures["divergences"] > 0,
            f"R-hat is {figures['r_hat']:.2f}": not figures["r_hat"] <= LARGEST_R_HAT,
            f"they are worth {figures['effective_samples']:.0f} independent ones": (
                figures["effective_samples"] < LEAST_EFFECTIVE_SAMPLES
            ),
        }
        if found := [fault for fault, is_true in faults.items() if is_true]:
            context.notes.append(
                f"HMC's draws may not be of the posterior: {', and '.join(found)}. Raise its warmup, steps or samples, "
                "or sample fewer layers."
            )
        member = sum(name.endswith("/acceptance") for name in context.diagnostics)
        prefix = f"hmc_member_{member}" if member else "hmc"
        context.diagnostics.update({f"{prefix}/{name}": value for name, value in figures.items()})
