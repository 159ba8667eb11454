from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn

from humble_lightning import PGD, MCDropout
from tests.helpers import Data, Project, loader, monitor, trainer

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
