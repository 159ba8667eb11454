"""Uncertainty and deferral for PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from humble_lightning.attacks import *  # noqa: F403
    from humble_lightning.callbacks import *  # noqa: F403
    from humble_lightning.data import *  # noqa: F403
    from humble_lightning.models import *  # noqa: F403

__version__ = "0.2.0"

# Imported on first use: Lightning takes seconds to load, and a deployed Predictor does not need it.
_EXPORTS = {
    "attacks": "AdaptivePGD PGD TransferPGD",
    "callbacks": "AdversarialTraining Context DeepEnsemble Laplace MCDropout Method PredictionWriter SWAG "
    "HMC SGMCMC SNGP SavedPredictor UncertaintyMonitor Variational",
    "calibration.drift": "DriftAlarm",
    "core.adapter": "Adapter",
    "core.aims": "Conformal Costs Novelty",
    "core.batch": "Batch",
    "core.draws": "Draws NetworkDraws Noise",
    "core.network": "Network",
    "core.predictor": "Predictor Score",
    "core.task": "Task",
    "data": "CIFAR10 CIFAR100 CSV Digits FashionMNIST ImageFolders NPZ Scraps",
    "deployment.export": "export_onnx",
    "deployment.predictor_file": "load_predictor",
    "errors": "HumbleError",
    "evaluation": "Results Shift calibrate evaluate",
    "methods.variational": "kl_divergence make_variational",
    "models": "BaselineCNN DUQCNN EvidentialCNN MultiHeadCNN TabularMLP VariationalCNN",
    "report.page": "write_report",
    "selection": "select",
    "scores.boundary_distance": "BoundaryDistance",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return importlib.import_module(f"{__name__}.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
