"""Datamodules with seeded splits, in which calibration rows are neither training nor test rows."""

from humble_lightning.data.arrays import CIFAR10, CIFAR100, NPZ, Digits, FashionMNIST, Scraps
from humble_lightning.data.folders import ImageFolders
from humble_lightning.data.tables import CSV

__all__ = ["CIFAR10", "CIFAR100", "CSV", "NPZ", "Digits", "FashionMNIST", "ImageFolders", "Scraps"]
