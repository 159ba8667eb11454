import math

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import humble_lightning as H
from tests.helpers import gated, mlp


def padded(length):
    tokens = torch.randint(1, 20, (12, 6), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([3, 4, 5, 6] * 3)[:, None]
    return nn.functional.pad(tokens, (0, length - 6)) * real, real


def expected(layers, tokens):
    """From each layer's weights for one row without padding."""
    return float(torch.stack([torch.special.entr(each).sum(-1).mean() for each in layers]).mean()) / math.log(tokens)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, padding_mask):
        return self.head(self.layer(self.embedding(tokens), src_key_padding_mask=padding_mask)[:, 0])


@torch.no_grad()
@pytest.mark.parametrize("length", [6, 9])
def test_torchs_transformer(length):
    network = Encoder().eval()
    tokens, real = padded(length)
    predictor = H.calibrate(network, [(tokens, ~real, torch.arange(12) % 3)], score="attention_entropy")
    row = network.embedding(tokens[:1, :3])
    weights = network.layer.self_attn(row, row, row, average_attn_weights=False)[1]
    assert float(predictor(tokens, ~real).score[0]) == pytest.approx(expected([weights], 3), abs=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_hugging_face_transformer(implementation):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, initializer_range=0.5, attn_implementation="eager", **sizes)
    network = BertForSequenceClassification(config).eval()
    tokens, real = padded(9)
    weights = network(tokens[:1, :3], output_attentions=True).attentions
    network.set_attn_implementation(implementation)
    inputs = {"input_ids": tokens, "attention_mask": real.long()}
    predictor = H.calibrate(network, [inputs | {"labels": torch.arange(12) % 2}], score="attention_entropy")
    predictor.save("predictor.pt")
    score = H.load_predictor("predictor.pt", network)(**inputs).score
    assert float(score[0]) == pytest.approx(expected(weights, 3), abs=1e-5)


@pytest.mark.slow
def test_it_is_exported():
    tokens, real = padded(6)
    predictor = H.calibrate(Encoder(), [(tokens, ~real, torch.arange(12) % 3)], score="attention_entropy")
    assert "score" in H.export_onnx(predictor, "predictor.onnx", (tokens, ~real))


def test_a_network_without_attention_is_refused():
    with pytest.raises(H.HumbleError, match="runs none"):
        H.calibrate(gated(mlp()), [(torch.rand(9, 8), torch.arange(9) % 3)], score="attention_entropy")
