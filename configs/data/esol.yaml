# Aqueous solubility (Delaney, 2004). Add --data.path FILE. Its column of another model's predictions is left out.
data:
  class_path: humble_lightning.CSV
  prior_init_args: keep
  init_args:
    target: measured log solubility in mols per litre
    features:
      - Minimum Degree
      - Molecular Weight
      - Number of H-Bond Donors
      - Number of Rings
      - Number of Rotatable Bonds
      - Polar Surface Area
    name: smiles
    validation: 0.05
    calibration: 0.15
model:
  class_path: humble_lightning.TabularMLP
  prior_init_args: keep
  init_args: {lr: 0.01, schedule: one_cycle, weight_decay: 0.01}
trainer: {max_epochs: 60}
