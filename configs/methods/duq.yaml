model:
  class_path: humble_lightning.DUQCNN
  prior_init_args: keep
monitor:
  score: centroid_distance
