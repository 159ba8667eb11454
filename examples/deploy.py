"""Labels new images from the file that plug_in.py saved, with no training data."""

import torch
from project import Classifier

from humble_lightning import load_predictor

images = torch.zeros(2, 1, 8, 8)
images[0, 0, :, 3:6] = 1  # a stroke
images[1, 0, ::2, ::3] = 0.4  # no digit at all

answer = load_predictor("predictor.pt", Classifier())(images)
print("labels", answer.label.tolist(), "deferred", answer.deferred.tolist())
