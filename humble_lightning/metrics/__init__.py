"""torchmetrics Metrics that work in any PyTorch program. Each has ``estimate()``: its value and a 95% interval."""

from humble_lightning.metrics.base import Estimator
from humble_lightning.metrics.calibration import ClasswiseCalibrationError, ExpectedCalibrationError
from humble_lightning.metrics.classification import Accuracy, BrierScore, NegativeLogLikelihood, SetCoverage, SetSize
from humble_lightning.metrics.deferral import AURC, AdversarialRisk, DeferralRate, Risk, WrongAnswered
from humble_lightning.metrics.detection import DetectionAUROC, FPRAt95
from humble_lightning.metrics.intervals import Estimate
from humble_lightning.metrics.reference import Agreement, TotalVariation
from humble_lightning.metrics.regression import RMSE, GaussianNLL, IntervalCoverage, IntervalWidth

__all__ = [
    "AURC",
    "RMSE",
    "Accuracy",
    "AdversarialRisk",
    "Agreement",
    "BrierScore",
    "ClasswiseCalibrationError",
    "DeferralRate",
    "DetectionAUROC",
    "Estimate",
    "Estimator",
    "ExpectedCalibrationError",
    "FPRAt95",
    "GaussianNLL",
    "IntervalCoverage",
    "IntervalWidth",
    "NegativeLogLikelihood",
    "Risk",
    "SetCoverage",
    "SetSize",
    "TotalVariation",
    "WrongAnswered",
]
