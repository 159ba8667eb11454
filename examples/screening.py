"""Screening, from patients with several scans each to a promise, an alarm and a recalibration.

The patients are made up, so it runs as it is.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset, WeightedRandomSampler

from humble_lightning import DriftAlarm, UncertaintyMonitor, calibrate, evaluate, load_predictor


def scans(patients, first, gain=1.0):
    """5% of the patients are sick. Each has 1 to 8 scans, which are much alike. ``gain`` is the scanner's."""
    sick = (torch.rand(patients) < 0.05).long()
    body = torch.randn(patients, 8) + sick[:, None]
    patient = torch.arange(patients).repeat_interleave(torch.randint(1, 9, (patients,)))
    scan = gain * (body[patient] + 0.3 * torch.randn(len(patient), 8))
    sites = ["north" if number % 2 else "south" for number in patient.tolist()]
    return StackDataset(scan=scan, sick=sick[patient], patient=first + patient, site=sites)


class Screener(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, scan):
        return self.net(scan)

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch["scan"])[:, 0], batch["sick"].float())

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=len(batch["sick"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def show(title, results):
    value, low, high = results.estimate("clean", "missed")
    print(f"{title}: missed {value:.3f} ({low:.3f} to {high:.3f}), deferral {results['clean/deferral']:.3f}")


if __name__ == "__main__":
    L.seed_everything(0)
    training = scans(2000, first=0)
    balanced = WeightedRandomSampler(1 + 18 * training.datasets["sick"], len(training))
    monitor = UncertaintyMonitor(
        calibration=0.5,  # half of the held-out patients calibrate, and the others test
        groups="patient",
        slices="site",
        max_missed=0.1,  # flag at least 90% of a sick patient's scans,
        confidence=0.95,  # and not only on average over calibrations
        temperature="bias",  # training sees as many sick patients as healthy ones
        names=["healthy", "sick"],
    )
    module = Screener()
    trainer = L.Trainer(max_epochs=3, callbacks=[monitor])
    trainer.fit(module, DataLoader(training, 128, sampler=balanced))
    trainer.test(module, DataLoader(scans(8000, first=10_000), 2000), verbose=False)
    show("first scanner", monitor.results[0])

    # In the clinic there are no labels. A scan is flagged where answer.label_set[:, 1] is true.
    predictor = load_predictor(monitor.folder / "predictor.pt", Screener())
    alarm = DriftAlarm(predictor)
    for day in range(1, 21):
        today = scans(50, first=20_000 + 50 * day, gain=1.0 if day <= 10 else 0.5).datasets
        alarm.update(predictor(today["scan"]), groups=today["patient"])
        if alarm.raised:
            print(f"The scanner changed on day 11. The alarm went off on day {day}: {alarm.cause}.")
            break

    # The promise is for the old scanner. Labelled scans from the new one restore it.
    calibration, test = (DataLoader(scans(4000, first, gain=0.5), 2000) for first in (30_000, 40_000))
    show("new scanner", evaluate(predictor, test))
    recalibrated = calibrate(predictor, calibration)
    show("recalibrated", evaluate(recalibrated, test))
    recalibrated.save("screener.pt")
