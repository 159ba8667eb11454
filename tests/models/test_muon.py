import copy

import pytest
import torch

from humble_lightning.models.muon import ADAM_BETAS, ADAM_SHARE, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 72), (32, 9)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape):
    matrix = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25


def test_kernels_move_as_under_torchs_muon_and_other_weights_as_under_its_adam():
    kernel = torch.randn(4, 3, 3, 3, requires_grad=True)
    bias = torch.randn(4, requires_grad=True)
    matrix = kernel.detach().flatten(1).clone().requires_grad_()
    same_bias = copy.deepcopy(bias)
    optimisers = [
        Muon([kernel], [bias], 0.1, 0.2),
        torch.optim.Muon([matrix], 0.1, weight_decay=0.2, momentum=0.7, ns_steps=3),
        torch.optim.Adam([same_bias], 0.1 * ADAM_SHARE, ADAM_BETAS),
    ]
    for _ in range(5):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        bias.grad = same_bias.grad = torch.randn(4)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(bias, same_bias)
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=3e-3, rtol=0)  # torch's is in bf16
