"""An attack made on another model and shown to this one (Papernot et al., 2017)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.attacks.pgd import PGD, batch_for
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.aims import Aims
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.digests import digest
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs, named_tensors
from humble_lightning.deployment.predictor_file import build_module, load_predictor
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, read_tensors


class TransferPGD(PGD):
    """``PGD`` on a separately trained source, by an attacker who cannot see the deployed weights.

    Args:
        source: A module, a Predictor, or the file of a predictor or checkpoint. A file of your own module is read
            into the architecture under attack.
        epsilon: The budget, as for ``PGD``, whose other arguments apply too.
        steps: Gradient steps for each start.
        cache: A folder in which attacked batches are kept for other models to reuse.
    """

    condition = "transfer"

    def __init__(
        self,
        source: nn.Module | str | Path,
        epsilon: float | str,
        steps: int = 20,
        cache: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, steps, **kwargs)
        self.source = source
        self.cache = cache
        self._victim: Predictor | None = None

    def prepare(self, predictor: Predictor) -> None:
        with torch.inference_mode(False):
            self._source = self._load(predictor).to(predictor.device)
        if _is_among(self._source.draws.network, predictor):
            raise HumbleError(
                "The transfer source is one of the networks under attack, which makes this a direct attack. Train "
                "the source separately, with another seed, or use PGD."
            )
        self._digest = digest(list(self._source.draws.all_weights()))
        self._victim = predictor

    def __call__(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Inputs:
        if self._victim is not predictor:
            self.prepare(predictor)
        if self.cache is None:
            return super().__call__(self._source, inputs, target)
        path = Path(self.cache) / f"{digest([self.settings(), named_tensors(inputs), target])}.pt"
        if not path.exists():
            attacked = super().__call__(self._source, inputs, target)
            with atomic(path) as scratch:
                torch.save({"attacked": self.space(batch_for(predictor, attacked, target)).clean}, scratch)
        with differentiating():
            space = self.space(batch_for(predictor, inputs, target))
        return space.inputs(read_tensors(path, "cached attack")["attacked"].to(space.clean))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"source": self._digest}

    def _load(self, victim: Predictor) -> Predictor:
        if isinstance(self.source, Predictor):
            return self.source
        network = victim.draws.network
        own = network.architecture

        def network_of(module: nn.Module) -> Network:
            adapter = own.adapter if type(module) is type(own.module) else Adapter()
            return Network.snapshot(Architecture(module, adapter, own.paired, own.traits))

        if isinstance(self.source, nn.Module):
            network = network_of(self.source)
        else:
            content = read_tensors(self.source, "transfer source")
            if "predictor" in content:
                return load_predictor(self.source, None if content.get("blueprint") else own.module, own.adapter)
            if content.get("blueprint"):
                network = network_of(build_module(content["blueprint"]))
            network = network.with_state(content.get("state_dict", content))
        task = victim.task.aiming_at(Aims(), victim.task.output, None, victim.task.ignore_index)
        return Predictor(NetworkDraws(network), task)


def _is_among(source: Network, victim: Predictor) -> bool:
    theirs = list(victim.draws.all_weights())
    return all(
        any(weight.shape == other.shape and torch.equal(weight, other.to(weight)) for other in theirs)
        for name, weight in source.weights.items()
        if weight.ndim > 1 and not name.endswith("_log_std")
    )
