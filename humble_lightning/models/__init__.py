"""Ready LightningModules. They take raw inputs, such as pixels in [0, 1], and normalise inside."""

from humble_lightning.models.baseline import BaselineCNN
from humble_lightning.models.duq import DUQCNN
from humble_lightning.models.evidential import EvidentialCNN
from humble_lightning.models.multi_head import MultiHeadCNN
from humble_lightning.models.tabular import TabularMLP
from humble_lightning.models.variational import VariationalCNN

__all__ = ["DUQCNN", "BaselineCNN", "EvidentialCNN", "MultiHeadCNN", "TabularMLP", "VariationalCNN"]
