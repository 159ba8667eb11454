"""Adds an ensemble of SWAGs to an unmodified project, defers 25%, attacks it and saves it. Then run deploy.py."""

import lightning.pytorch as L
from project import Classifier, Handwriting

from humble_lightning import PGD, SWAG, DeepEnsemble, UncertaintyMonitor

monitor = UncertaintyMonitor(deferral=0.25, attacks=[PGD(epsilon=16 / 255, steps=5)])
trainer = L.Trainer(max_epochs=10, callbacks=[DeepEnsemble(3, reinit="all"), SWAG(samples=10), monitor])
trainer.fit(module := Classifier(), datamodule=Handwriting())
trainer.test(module, datamodule=Handwriting())
monitor.predictor.save("predictor.pt")
