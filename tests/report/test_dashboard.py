import importlib
import re

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from torch import nn

from humble_lightning import PGD, DeepEnsemble, MCDropout
from humble_lightning.report import dashboard
from tests.helpers import Data, Project, loader, monitor, trainer
from tests.report.runs import classified, overconfident

NASTY = "<script>$\\x$"


class TakesImages(DummyLogger):
    def log_image(self, key, images):
        self.keys = [*vars(self).get("keys", []), key]


@pytest.mark.slow
def test_figures_scalars_and_hyperparameters_arrive_at_the_checkpoints_step():
    def project():
        return Project(nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 3)))

    data, logger, other = Data(shape=(1, 4, 4), noise=0.9), TensorBoardLogger("logs"), TakesImages()
    trainer(saver := ModelCheckpoint()).fit(project(), datamodule=data)
    ood = loader(20, 9, shape=(1, 4, 4), noise=3)
    watch = monitor(
        attacks=[PGD(0.1, 2)],
        shifts=["noise"],
        ood=ood,
        report=True,
        name=NASTY,
        names=[NASTY, "b", "c"],
        temperature=True,
    )
    run = trainer(MCDropout(5), watch, logger=[logger, other])
    logged = run.test(project(), datamodule=data, ckpt_path=saver.best_model_path, verbose=False)[0]
    events = EventAccumulator(logger.log_dir).Reload()
    (point,) = events.Scalars("test_pgd/risk")
    assert (point.step, point.value) == (16, logged["test_pgd/risk"])
    figures = "reliability risk_coverage confusions scores uncertainty_split risk_by_epsilon shift"
    figures += " deferred confidently_wrong"
    assert events.Tags()["images"] == other.keys == [f"test_{name}" for name in figures.split()]
    assert events.Images("test_reliability")[0].step == 16
    experiment = metadata.parse_experiment_plugin_data(events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG])
    assert [info.name.tag for info in experiment.metric_infos] == list(dashboard.COLUMNS)
    assert metadata.SESSION_START_INFO_TAG not in events.PluginTagToContent("hparams")
    row = EventAccumulator(f"{logger.log_dir}/tested").Reload()
    start = row.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(start).hparams
    assert float(settings["Temperature"].string_value) == pytest.approx(
        watch.results[0].summary["temperature"], rel=0.01
    )
    assert row.Scalars("test_clean/ece")[0].value == logged["test_clean/ece"]
    page = (watch.folder / "report.html").read_text()
    assert NASTY not in page
    assert "&lt;script&gt;" in page
    assert page.count("data:image/webp") == 9


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_packages_logger_gets_the_layout_the_figures_and_what_was_measured(package):
    logger = importlib.import_module(f"{package}.loggers").TensorBoardLogger("logs")
    results = classified(overconfident(300))
    results.summary["adapter"] = {"description": "The network is <ema_model>.", "checked": False}
    dashboard.lay_out([logger], ("mean_overlap",), has_members=False)
    dashboard.publish([logger], results, "test", 3)
    logger.finalize("success")

    events = EventAccumulator(logger.log_dir).Reload()
    assert b"Mean overlap" in events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    assert "test_reliability" in events.Tags()["images"]
    text = events.Tensors("test/checks/text_summary")[0].tensor_proto.string_val[0].decode()
    assert r"The network is &lt;ema\_model&gt;. This was not checked against the project's own step." in text
    assert "None was found" not in text


def test_the_layout_starts_no_run_on_another_logger():
    class Remote(DummyLogger):
        @property
        def experiment(self):
            raise AssertionError

    dashboard.declare_columns([Remote()], {})
    dashboard.lay_out([Remote()], ("accuracy",), has_members=False)


@pytest.mark.slow
def test_an_ensembles_curves_are_those_of_its_mean_and_each_member_has_a_run():
    data, logger = Data(noise=0.9), TensorBoardLogger("logs")
    watch = monitor(temperature=False)
    fit = trainer(DeepEnsemble(2), watch, logger=logger)
    module = Project(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)))
    fit.fit(module, datamodule=data)
    fit.validate(module, datamodule=data, verbose=False)
    inputs, labels = data.val_dataloader().dataset[:]
    probs = watch.predictor(inputs).probs

    events = EventAccumulator(logger.log_dir).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    gap = probs.amax(1).mean() - (probs.argmax(1) == labels).float().mean()
    assert last["ensemble/val_clean/overconfidence"] == pytest.approx(float(gap), abs=1e-5)
    assert last["ensemble/val_clean/nll"] == pytest.approx(float(nn.functional.nll_loss(probs.log(), labels)), abs=1e-5)
    member = EventAccumulator(f"{logger.log_dir}/member_1").Reload()
    assert member.Scalars("val_clean/nll")[-1].value == last["member_1/val_clean/nll"] != last["ensemble/val_clean/nll"]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    for chart in (chart for category in layout.category for chart in category.chart):
        assert any(re.match(chart.multiline.tag[0], tag) for tag in last), chart.title


@pytest.mark.parametrize("rows", [0, 20])
def test_a_fit_without_validation_rows_gets_no_blank_charts(rows):
    logger = TensorBoardLogger("logs")
    trainer(monitor(), logger=logger).fit(Project(), loader(64, 1), loader(rows, 2) if rows else [])
    assert ("custom_scalars__config__" in EventAccumulator(logger.log_dir).Reload().Tags()["tensors"]) == bool(rows)
