"""What frozen, pretrained encoders make of CLINC150's queries and of small images. Each is computed once."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers

TEXT_ENCODER = "sentence-transformers/all-mpnet-base-v2"
IMAGE_ENCODER = "facebook/dinov2-small"
SIDE = 224


def cached(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path)


@torch.no_grad()
def clinc(path):
    """For each split, the embeddings and the intents, with -1 for those out of scope."""
    splits = json.loads(Path(path).read_bytes())
    intents = sorted({intent for _, intent in splits["train"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER)
    encoder = transformers.AutoModel.from_pretrained(TEXT_ENCODER)
    embedded = {}
    for name, rows in splits.items():
        tokens = tokenizer([text for text, _ in rows])["input_ids"]
        lengths = torch.tensor(list(map(len, tokens)))
        embeddings = torch.empty(len(rows), encoder.config.hidden_size)
        for length in lengths.unique():  # so that nothing is padded
            for part in (lengths == length).nonzero()[:, 0].split(128):
                embeddings[part] = encoder(torch.tensor([tokens[row] for row in part])).last_hidden_state.mean(1)
        labels = [intents.index(intent) if intent in intents else -1 for _, intent in rows]
        embedded[name] = (embeddings, torch.tensor(labels))
    return embedded


def image_sets(cifar10, cifar100, mnist, fashion):
    """Those that choose the default score come from training parts, or are the first 300 of CIFAR-100's."""
    familiar = np.load(cifar10)
    images, labels = familiar["train_images"], familiar["train_labels"]
    sets = {"train": (images[:2500], labels[:2500]), "val": (images[2500:3000], labels[2500:3000])}
    sets["test"] = (familiar["test_images"][:1200], familiar["test_labels"][:1200])
    others = next(array for name, array in np.load(cifar100).items() if name.endswith("images"))
    others = np.random.default_rng(0).permutation(others)
    unfamiliar = {"CIFAR-100 val": others[:300], "CIFAR-100 test": others[400:1600]}
    for name, path in (("MNIST", mnist), ("Fashion-MNIST", fashion)):
        arrays = np.load(path)
        unfamiliar |= {f"{name} val": arrays["train_images"][:100], f"{name} test": arrays["test_images"][:400]}
    return sets | {name: (each, np.full(len(each), -1)) for name, each in unfamiliar.items()}


def as_pixels(images):
    """Floats of shape (rows, 3, 32, 32), from colour or grey bytes."""
    pixels = torch.from_numpy(images) / 255
    pixels = pixels[:, None].expand(-1, 3, -1, -1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
    return F.interpolate(pixels, 32, mode="bilinear")


@torch.no_grad()
def photos(sets):
    encoder = transformers.AutoModel.from_pretrained(IMAGE_ENCODER)
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225])[:, None, None]

    def embed(pixels):
        return encoder((F.interpolate(pixels, SIDE, mode="bicubic") - mean) / std).pooler_output.clone()

    return {
        name: (torch.cat([embed(part) for part in as_pixels(images).split(4)]), torch.from_numpy(labels).long())
        for name, (images, labels) in sets.items()
    }
