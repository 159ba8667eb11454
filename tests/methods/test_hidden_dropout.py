"""Dropout that no ``nn.Dropout`` shows in evaluation mode, and dropout over padded sequences."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torchvision.ops import StochasticDepth

from humble_lightning import Network, calibrate, load_predictor
from humble_lightning.core.predictor import Predictor
from humble_lightning.methods.mc_dropout import dropout_draws
from humble_lightning.tasks.classification import Classification

WIDTH = 8


class Around(nn.Module):
    """Rows of ``(length, WIDTH)`` through one layer, called as ``call`` says."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call

    def forward(self, x):
        return self.call(self, x).mean(1)


def packed(module, x):
    sequences = pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
    return module.layer(sequences)[1][-1][:, None]


def only_in_training(module, x):
    return module.layer(F.dropout(x, 0.4) if module.training else x)


def rate_only_in_training(module, x):
    heads = module.layer(x)[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4 * module.training, is_causal=True)[:, 0]


def attending(**options):
    return lambda module, x: module.layer(x, x, x, **options)[0]


def first_result(module, x):
    return module.layer(x)[0]


NETWORKS = {
    "lstm": lambda: Around(nn.LSTM(WIDTH, 6, 3, dropout=0.4, batch_first=True, bidirectional=True), first_result),
    "rnn": lambda: Around(nn.RNN(WIDTH, 6, 2, dropout=0.4), lambda m, x: m.layer(x.transpose(0, 1))[0].transpose(0, 1)),
    "packed_gru": lambda: Around(nn.GRU(WIDTH, 6, 2, dropout=0.4), packed),
    "attention": lambda: Around(nn.MultiheadAttention(WIDTH, 2, 0.4, batch_first=True), attending()),
    "fused": lambda: Around(nn.MultiheadAttention(WIDTH, 2, 0.4, batch_first=True), attending(need_weights=False)),
    "only_in_training": lambda: Around(nn.Linear(WIDTH, 6), only_in_training),
    "rate_only_in_training": lambda: Around(nn.Linear(WIDTH, 6), rate_only_in_training),
    "stochastic_depth": lambda: Around(StochasticDepth(0.4, "row"), lambda m, x: x + m.layer(x.sin())),
}


def sampled(net, inputs, samples, notes=None):
    network = Network.of(net)
    network.architecture.inspect(inputs)
    draws = dropout_draws(network, inputs, samples, torch.Generator().manual_seed(0), notes)
    draws.prepare(inputs)
    return draws


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_the_draws_have_the_mean_and_spread_of_training_mode(name):
    net = NETWORKS[name]().eval()
    x = 2 * torch.randn(3, 5, WIDTH)
    ours = sampled(net, x, 300)(x)
    assert not any(layer.training for layer in net.modules())
    theirs = net.train()(x.repeat(2000, 1, 1)).unflatten(0, (2000, 3))
    assert ours.std(0).mean().item() == pytest.approx(theirs.std(0).mean().item(), rel=0.15)
    assert (ours.mean(0) - theirs.mean(0)).abs().mean() < 0.15 * theirs.std(0).mean()


def test_dropout_that_comes_with_other_changes_is_named_and_left_alone():
    def noisy(module, x):
        return module.layer(F.dropout(x + torch.randn_like(x)) if module.training else x)

    notes = []
    x = torch.randn(3, 5, WIDTH)
    draws = sampled(Around(nn.Dropout(0.2), noisy), x, 4, notes)
    assert torch.equal(draws(x), draws(x))
    assert "The dropout of Around is not sampled" in notes[0]


class Reader(nn.Module):
    """Ignores padding, on either side. ``marks`` says how it learns which positions those are."""

    def __init__(self, pad, marks):
        super().__init__()
        self.pad = pad
        self.embedding = nn.Embedding(20, WIDTH, padding_idx=pad if marks == "padding_idx" else None)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.3, batch_first=True)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, tokens, mask=None):
        padded = tokens == self.pad
        features = self.layer(self.embedding(tokens), src_key_padding_mask=padded)
        return self.head(features.masked_fill(padded[:, :, None], 0).sum(1))


def padded(rows, pad, marks, side, extra=0):
    tokens = F.pad(pad_sequence(rows, True, pad, side), (extra, 0) if side == "left" else (0, extra), value=pad)
    masks = {"ones_are_real": (tokens != pad).long(), "true_is_padding": tokens == pad}
    return (tokens, masks[marks]) if marks in masks else tokens


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["ones_are_real", "true_is_padding", "padding_idx", "nothing"])
@pytest.mark.parametrize("calibrated_on", ["left", "right"])
@torch.no_grad()
def test_padding_changes_no_draw_and_no_fingerprint(marks, calibrated_on):
    pad = 19
    rows = [torch.randint(pad, (length,)) for length in (6, 2, 4, 3, 5)]
    inputs = padded(rows, pad, marks, calibrated_on)
    draws = sampled(Reader(pad, marks), inputs, 4)
    calibrate(Predictor(draws, Classification()), [(inputs, torch.zeros(5, dtype=torch.long))]).save("p.pt")
    draws = load_predictor("p.pt", Reader(pad, marks)).draws
    batch = draws.network.architecture.batch
    alone = [padded([row], pad, marks, "right") for row in rows]
    expected = torch.cat([draws(each) for each in alone], dim=1)
    fingerprints = torch.cat([batch(each).fingerprints() for each in alone])
    assert expected.std(0).amin() > 0
    assert len(fingerprints.unique()) == 5

    @given(st.sampled_from(["left", "right"]), st.integers(0, 3))
    def check(side, extra):
        together = padded(rows, pad, marks, side, extra)
        assert torch.allclose(draws(together), expected, atol=1e-4)
        assert torch.equal(batch(together).fingerprints(), fingerprints)

    check()
