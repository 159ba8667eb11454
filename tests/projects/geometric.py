"""PyTorch Geometric, importable in the tests and in an ensemble's workers."""

import importlib
from unittest import mock

import torch

# torch-geometric 2.8.1 decorates with torch.jit.script, which torch 2.16 has removed.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    pyg = importlib.import_module("torch_geometric")
