"""A U-Net that finds nuclei, with maps of its uncertainty and a gate on whole images.

The data is the first stage of the 2018 Data Science Bowl (bbbc.broadinstitute.org/BBBC038), as an .npz with uint8
``images`` of shape (rows, side, side, 3) and ``masks`` of shape (rows, side, side) that are 1 on any nucleus.
"""

import argparse

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from figures import show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from humble_lightning import MCDropout, PredictionWriter, UncertaintyMonitor


def block(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.up = nn.ModuleList([block(64 + 32, 32), block(32 + 16, 16)])
        self.dropout = nn.Dropout2d(0.1)
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(stage(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(self.dropout(x), scale_factor=2), skips.pop()], dim=1))
        return self.head(x)

    def training_step(self, batch, batch_idx):
        half = batch[0].shape[2] // 2
        top, left, turns = (int(torch.randint(limit, ())) for limit in (half + 1, half + 1, 4))
        images, masks = (part[:, :, top : top + half, left : left + half].rot90(turns, (2, 3)) for part in batch)
        return F.binary_cross_entropy_with_logits(self(images.contiguous(memory_format=torch.channels_last)), masks)

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.binary_cross_entropy_with_logits(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loaders(path):
    arrays = np.load(path)
    images = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2) / 255
    rows = TensorDataset(images, torch.from_numpy(arrays["masks"])[:, None].float())
    training, validation, test = random_split(rows, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))
    return DataLoader(training, 8, shuffle=True), DataLoader(validation, 8), DataLoader(test, 8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    L.seed_everything(0)
    training, validation, test = loaders(options.data)
    module = UNet()
    L.Trainer(max_epochs=options.epochs, check_val_every_n_epoch=10).fit(module, training, validation)

    for name, methods in {"control": [], "MC dropout": [MCDropout(20)]}.items():
        monitor = UncertaintyMonitor(calibration=validation, max_missed=0.1, name=name)
        trainer = L.Trainer(callbacks=[*methods, monitor, PredictionWriter("nuclei.csv")])
        trainer.test(module, test, verbose=False)
        show(monitor, "dice", "nll", "ece", "error_auroc", "deferral", "risk", "missed")
    trainer.predict(module, test, return_predictions=False)  # the table, and a folder of masks and maps
