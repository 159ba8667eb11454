model:
  class_path: humble_lightning.MultiHeadCNN
