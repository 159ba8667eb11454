"""Gives a trained checkpoint MC dropout, a temperature, prediction sets and a gate with a guarantee."""

import lightning.pytorch as L
from project import Classifier, Handwriting

from humble_lightning import MCDropout, UncertaintyMonitor

L.seed_everything(0)
# Stands for the checkpoint that you already have. It never saw the validation rows.
earlier = L.Trainer(max_epochs=10, limit_val_batches=0)
earlier.fit(Classifier(), datamodule=(data := Handwriting()))

monitor = UncertaintyMonitor(max_risk=0.05, temperature=True, conformal=0.95, calibration=data.val_dataloader())
trainer = L.Trainer(callbacks=[MCDropout(), monitor])
trainer.test(Classifier(), datamodule=data, ckpt_path=earlier.checkpoint_callback.best_model_path)
print("guaranteed", monitor.predictor.info["calibration"]["guaranteed"])
