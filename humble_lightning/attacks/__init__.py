"""Attacks on a Predictor. Plain PyTorch: call one with ``(predictor, inputs, target)`` to get attacked inputs."""

from humble_lightning.attacks.adaptive import AdaptivePGD
from humble_lightning.attacks.pgd import PGD
from humble_lightning.attacks.transfer import TransferPGD

__all__ = ["PGD", "AdaptivePGD", "TransferPGD"]
