import importlib

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn

from humble_lightning import PGD, MCDropout
from humble_lightning.report import dashboard
from tests.helpers import Data, Project, loader, monitor, trainer
from tests.report.runs import classified, overconfident

NASTY = "<script>$\\x$"


class TakesImages(DummyLogger):
    def log_image(self, key, images):
        self.keys = [*vars(self).get("keys", []), key]


def test_figures_scalars_and_hyperparameters_arrive_at_the_checkpoints_step():
    def project():
        return Project(nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 3)))

    data, logger, other = Data(shape=(1, 4, 4), noise=0.9), TensorBoardLogger("logs"), TakesImages()
    trainer(saver := ModelCheckpoint()).fit(project(), datamodule=data)
    ood = loader(20, 9, shape=(1, 4, 4), noise=3)
    watch = monitor(attacks=[PGD(0.1, 2)], shifts=["noise"], ood=ood, report=True, name=NASTY, names=[NASTY, "b", "c"])
    run = trainer(MCDropout(5), watch, logger=[logger, other])
    logged = run.test(project(), datamodule=data, ckpt_path=saver.best_model_path, verbose=False)[0]
    events = EventAccumulator(logger.log_dir).Reload()
    (point,) = events.Scalars("test_pgd/risk")
    assert (point.step, point.value) == (16, logged["test_pgd/risk"])
    figures = "reliability risk_coverage scores uncertainty_split risk_by_epsilon shift deferred confidently_wrong"
    assert events.Tags()["images"] == other.keys == [f"test_{name}" for name in figures.split()]
    assert events.Images("test_reliability")[0].step == 16
    experiment = metadata.parse_experiment_plugin_data(events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG])
    assert "test_pgd/risk" in [info.name.tag for info in experiment.metric_infos]
    page = (watch.folder / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") == 8


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_packages_logger_gets_the_layout_the_figures_and_what_was_measured(package):
    logger = importlib.import_module(f"{package}.loggers").TensorBoardLogger("logs")
    results = classified(overconfident(300))
    results.summary["adapter"] = {"description": "The network is <ema_model>.", "checked": False}
    dashboard.lay_out([logger], {"lr": 0.1}, ("mean_overlap", "risk"), ("mean_overlap",))
    dashboard.publish([logger], results, "test", 3)
    logger.finalize("success")

    events = EventAccumulator(logger.log_dir).Reload()
    experiment = metadata.parse_experiment_plugin_data(events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG])
    assert "test_clean/mean_overlap" in [info.name.tag for info in experiment.metric_infos]
    assert b"Mean overlap" in events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    assert "test_reliability" in events.Tags()["images"]
    text = events.Tensors("test/checks/text_summary")[0].tensor_proto.string_val[0].decode()
    assert text.startswith(r"The network is &lt;ema\_model&gt;. This was not checked against the project's own step.")
    assert "No check found a fault" not in text


def test_the_layout_starts_no_run_on_another_logger():
    class Remote(DummyLogger):
        @property
        def experiment(self):
            raise AssertionError

    dashboard.lay_out([Remote()], {}, ("accuracy",), ("accuracy",))
