# Your own photos, a folder for each class. Add --data.path FOLDER.
data:
  class_path: humble_lightning.ImageFolders
  prior_init_args: keep
  init_args: {image_size: 64, flip: true, shift: 4}
trainer: {max_epochs: 20}
