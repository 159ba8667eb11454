"""Lightning callbacks. They decide when things happen; the mathematics lives in plain classes and functions."""

from humble_lightning.callbacks.adversarial_training import AdversarialTraining
from humble_lightning.callbacks.ensemble import DeepEnsemble
from humble_lightning.callbacks.hmc import HMC
from humble_lightning.callbacks.laplace import Laplace
from humble_lightning.callbacks.mc_dropout import MCDropout
from humble_lightning.callbacks.method import Context, Method
from humble_lightning.callbacks.monitor import UncertaintyMonitor
from humble_lightning.callbacks.saved import SavedPredictor
from humble_lightning.callbacks.sgmcmc import SGMCMC
from humble_lightning.callbacks.sngp import SNGP
from humble_lightning.callbacks.swag import SWAG
from humble_lightning.callbacks.variational import Variational
from humble_lightning.callbacks.writer import PredictionWriter

__all__ = [
    "HMC",
    "SGMCMC",
    "SNGP",
    "SWAG",
    "AdversarialTraining",
    "Context",
    "DeepEnsemble",
    "Laplace",
    "MCDropout",
    "Method",
    "PredictionWriter",
    "SavedPredictor",
    "UncertaintyMonitor",
    "Variational",
]
