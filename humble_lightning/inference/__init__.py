"""Draws, the Predictor and its calibration. Plain PyTorch: nothing here imports Lightning."""

from humble_lightning.inference.adapter import Adapter
from humble_lightning.inference.boundary import BoundaryDistance
from humble_lightning.inference.calibration import Gate, calibrate
from humble_lightning.inference.classification import Classification, ClassPrediction
from humble_lightning.inference.conformal import Conformal
from humble_lightning.inference.draws import Draws, NetworkDraws, Noise, Union
from humble_lightning.inference.dropout import dropout_draws
from humble_lightning.inference.export import export_onnx
from humble_lightning.inference.network import Network
from humble_lightning.inference.predictor import Predictor, Score
from humble_lightning.inference.regression import Regression, RegressionPrediction
from humble_lightning.inference.storage import load_predictor
from humble_lightning.inference.variational import kl_divergence, make_variational

__all__ = [
    "Adapter",
    "BoundaryDistance",
    "ClassPrediction",
    "Classification",
    "Conformal",
    "Draws",
    "Gate",
    "Network",
    "NetworkDraws",
    "Noise",
    "Predictor",
    "Regression",
    "RegressionPrediction",
    "Score",
    "Union",
    "calibrate",
    "dropout_draws",
    "export_onnx",
    "kl_divergence",
    "load_predictor",
    "make_variational",
]
