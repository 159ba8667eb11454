"""From 500 photos to a gated classifier: a pretrained ResNet-18, beside a network from scratch.

    pip install 'humble-lightning[pretrained]'
    python photos.py cifar10.npz

It writes a few of the photos as files in class folders, and runs the README's commands on them. The data is any .npz
with uint8 ``train_images`` and ``test_images``, and ``train_labels`` and ``test_labels``: one from
https://medmnist.com, or CIFAR-10 (Krizhevsky, 2009) from torchvision:

    train, test = (torchvision.datasets.CIFAR10("data", part, download=True) for part in (True, False))
    numpy.savez("cifar10.npz", train_images=train.data, train_labels=train.targets,
                test_images=test.data, test_labels=test.targets)
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from humble_lightning import Results
from humble_lightning.cli import main as humble


def write_photos(arrays, split, count, root):
    """Writes ``count`` random photos of a split as ``root/split/class/number.png``."""
    images = arrays[f"{split}_images"]
    labels = arrays[f"{split}_labels"].reshape(-1)
    for row in np.random.default_rng(0).permutation(len(images))[:count]:
        folder = root / split / str(labels[row])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row]).save(folder / f"{row}.png")


def fit_and_test(name, settings, output):
    logs = ["--trainer.default_root_dir", str(output / name)]
    humble(["fit", "--config", "folders", *settings, *logs])
    (checkpoint,) = (output / name).rglob("*.ckpt")
    humble(["test", "--ckpt_path", str(checkpoint), "--monitor.name", name, *logs])
    return Results.load(output / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k", help="a hub name or a folder")
    parser.add_argument("--precision", default="32-true", help="bf16-mixed is faster where the hardware has it")
    parser.add_argument("--output", type=Path, default=Path("runs/photos"), help="a new folder")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists. Name a new folder with --output.")

    photos = options.output / "photos"
    with np.load(options.path) as arrays:
        write_photos(arrays, "train", 500, photos)
        write_photos(arrays, "test", 2000, photos)
    shared = ["--data.path", str(photos), "--trainer.max_epochs", str(options.epochs)]
    shared += ["--trainer.precision", options.precision]
    models = {
        "scratch": [],
        "scratch_residual": ["--config", "residual"],
        "pretrained": ["--config", "pretrained", "--model.backbone", options.backbone],
    }
    runs = [fit_and_test(name, [*shared, *model], options.output) for name, model in models.items()]

    for results in runs:
        for metric in ("accuracy", "nll", "ece", "deferral", "risk"):
            figure = results.estimate("clean", metric)
            print(f"{results.name:18} {metric:10} {figure.value:.3f} ({figure.low:.3f} to {figure.high:.3f})")


if __name__ == "__main__":
    main()
