"""Makes a user's own network aware of distance (Liu et al., 2020)."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.core.twins import layer_of, used_parameters
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.methods.sngp import last_layer, make_gaussian_process, sngp_draws
from humble_lightning.methods.spectral import SpectralBounds
from humble_lightning.trainer import internals
from humble_lightning.trainer.optimising import check_optimised
from humble_lightning.trainer.witnessing import Probe


class SNGP(Method):
    """Puts a Gaussian process in place of the last layer, and bounds the spectral norm of the others in training.

    Args:
        samples: The number of draws.
        layer: The name of the Linear layer or 1x1 convolution that gives the prediction. The last defined by default.
        features: The number of random Fourier features.
        length_scale: Of the kernel, in units in which two training rows lie about 1.4 apart.
        bound: On each other trainable layer's spectral norm. One that starts higher is held to where it starts.
        ridge: The noise's variance over the prior's. Lower values leave less variance near training rows.
        rows: The most training rows that the posterior is computed from.
    """

    trains = True

    def __init__(
        self,
        samples: int = 30,
        layer: str | None = None,
        features: int = 1024,
        length_scale: float = 1.0,
        bound: float = 6.0,
        ridge: float = 1.0,
        rows: int = 50_000,
    ) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)
        self.layer = layer
        self.features = check_count("features", features)
        self.length_scale = check_positive("length_scale", length_scale)
        self.bound = check_positive("bound", bound)
        self.ridge = check_positive("ridge", ridge)
        self.rows = check_count("rows", rows)
        self.load_state(None)

    def draws(self, network: Network, context: Context) -> Draws:
        name, _ = last_layer(network.architecture.module, self.layer)
        if not network.weights[f"{name}.gp_centre"].any():
            raise HumbleError(
                "SNGP's last layer has not been trained. Fit with SNGP(), or pass such a fit's ckpt_path."
            )
        training = context.sources.training_batches(self.rows)
        return sngp_draws(network, name, training, self.ridge, self.samples, context.generator)

    def reads_training_rows(self, module: LightningModule) -> bool:
        return True

    def check_before_training(self, probe: Probe) -> None:
        name, _ = last_layer(probe.architecture.module, self.layer)
        inputs = probe.architecture.batch(probe.inputs).sample(2)
        weights = probe.architecture.live_weights()
        used = [layer_of(each) for each in used_parameters(probe.architecture, inputs) if weights[each].ndim > 1]
        if used[-1:] != [name]:
            raise HumbleError(
                f"SNGP took the place of {name}, and the prediction comes from {used[-1:]}. Name the last layer with "
                "SNGP(layer=...). If the step evaluates an average of the weights, use SWAG, Laplace or MCDropout."
            )

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"bounds": dict(self._bounds.state)}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self._bounds = SpectralBounds(self.bound, state["bounds"] if state else {})

    def on_model_built(self, trainer: Trainer, module: LightningModule) -> None:
        name, layer = last_layer(module, self.layer)
        make_gaussian_process(layer, self.features, self.length_scale)
        for copy in internals.copies_of(module, trainer):
            twin = copy.get_submodule(name)
            make_gaussian_process(twin, self.features, self.length_scale)
            twin.load_state_dict(layer.state_dict())

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        if trainer.state.fn == "fit" and not (loaded or trainer.global_step):
            self.forget()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        name, layer = last_layer(pl_module, self.layer)
        check_optimised(trainer, {f"{name}.gp_weight": layer.gp_weight})
        for optimizer in trainer.optimizers:
            self.undo.enter_context(optimizer.register_step_post_hook(lambda *_: self._bounds.enforce(pl_module)))
