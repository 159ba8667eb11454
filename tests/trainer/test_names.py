"""Names belong to the outputs one for one, and are never padded or shifted."""

import pytest
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from humble_lightning import HumbleError
from tests.helpers import Data, Project, fit_and_test, monitor, photo_folders, trainer

CLASSES = ["apple", "lime", "plum"]


def photos(folder, classes):
    photo_folders(folder, classes, count=6)
    as_floats = v2.Compose([v2.Resize((2, 2)), v2.PILToTensor(), v2.Lambda(lambda pixels: pixels / 255)])
    return DataLoader(ImageFolder(folder, as_floats), 6)


def module():
    return Project(nn.Sequential(nn.Flatten(), nn.Linear(12, 3)))


def test_a_split_whose_labels_are_shifted_is_refused_before_training_or_testing():
    train = photos("train", CLASSES)
    short = photos("shifted", CLASSES[1:])
    run = trainer(monitor())
    with pytest.raises(HumbleError, match="'apple' in the training data and 'lime' in the validation"):
        run.fit(module(), train, short)
    assert run.global_step == 0
    run = trainer(monitor(), max_epochs=1)
    run.fit(module(), train, val := photos("val", CLASSES))
    run.save_checkpoint("fit.ckpt")
    with pytest.raises(HumbleError, match="'lime' in the test"):
        trainer(monitor(calibration=val)).test(module(), short, ckpt_path="fit.ckpt")
    with pytest.raises(HumbleError, match="has the 2 classes"):
        trainer(monitor(calibration=short)).test(module(), val)


def test_a_split_that_lacks_the_last_class_gets_the_training_names():
    watch = monitor()
    run = trainer(watch, max_epochs=1)
    run.fit(fitted := module(), photos("train", CLASSES), photos("val", CLASSES[:2]))
    run.test(fitted, photos("test", CLASSES))
    assert watch.predictor.task.names == CLASSES


def test_names_of_another_count_are_left_out_with_a_note():
    data = Data()
    data.classes = list("abcde")
    watch, _ = fit_and_test(data=data, max_epochs=1)
    assert watch.predictor.task.names is None
    assert "5 names and the model 3 outputs" in watch.results[0].warnings[0]
