"""Real processes: one device, two gloo ranks, and two nodes on the loopback interface."""

import csv
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from humble_lightning import SWAG, DeepEnsemble, Variational
from humble_lightning.workers.pool import MemberError
from tests.helpers import Data, OneCycle, Project, blobs, mlp, same_weights, trainer

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("project.py")
LAYOUTS = {"one device": (1, 1), "two ranks": (2, 1), "two nodes": (1, 2)}


@pytest.fixture
def launch():
    """Starts the script on each node, and ends whatever a failed test leaves running."""
    marker = str(Path.cwd())

    def start(job, layout):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        devices, nodes = LAYOUTS[layout]
        shared = os.environ | {
            "PYTHONPATH": str(SCRIPT.parents[2]),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
        shared |= {"TEST_MARKER": marker}
        with Path("output.txt").open("w") as output:
            return [
                subprocess.Popen(
                    [sys.executable, SCRIPT, job, str(devices), str(nodes)],
                    env=shared | {"NODE_RANK": str(node)},
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
                )
                for node in range(nodes)
            ]

    yield start
    for process in survivors():
        process.kill()


def survivors():
    marker = str(Path.cwd())
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARKER") == marker]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, Path("output.txt").read_text()
        time.sleep(0.1)


def finish(processes, name):
    assert [process.wait(300) for process in processes] == [0] * len(processes), Path("output.txt").read_text()
    return torch.load(name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_equal_fits_of_their_own_and_resume_exactly(launch, layout):
    ranks = max(LAYOUTS[layout])
    found = finish(launch("whole", layout), f"whole-{ranks}.pt")
    assert found["steps"] == found["manual_steps"] == [64 // ranks] * 3
    assert found["rows"] == [4 * 128] * 2
    for seed, member in list(zip(found["seeds"], found["members"], strict=True))[1:]:
        seed_everything(seed)
        trainer(SWAG(start=1), accumulate_grad_batches=ranks).fit(alone := OneCycle(), datamodule=Data(batch_size=8))
        assert same_weights(member, alone)
    assert all(map(same_weights, found["members"], found["resumed"], strict=True))
    run = trainer(Variational(), max_steps=1)
    seed_everything(0)
    run.fit(Project(), datamodule=Data())
    assert found["kl"] == pytest.approx(float(run.callback_metrics["variational/kl_per_row"]))


def test_two_ranks_give_the_one_process_numbers(launch):
    run = trainer(SWAG())
    run.fit(Project(mlp(norm=True)), datamodule=Data())
    run.save_checkpoint("swag.ckpt", weights_only=False)
    one, two = (
        finish(launch("evaluate", name), f"evaluate-{n}.pt") for n, name in [(1, "one device"), (2, "two ranks")]
    )
    for key in (11, 1, "stream", "validation"):
        one[key].pop("test_loss", None)  # the user's own, which counts padding
        assert len(one[key]) >= 4
        assert {name: two[key][name] for name in one[key]} == pytest.approx(one[key], abs=1e-5, nan_ok=True), key
    assert two["stream_rows"] == 11
    assert len(two["rows"]) == 11
    for expected, row in zip(one["rows"], two["rows"], strict=True):
        assert row == pytest.approx(expected, abs=1e-5)
    labels = [
        [line.split(",")[:2] for line in Path(name).read_text().splitlines()] for name in ("rows.csv", "rows_1.csv")
    ]
    assert labels[0] == labels[1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_orphan_and_a_whole_checkpoint(launch, layout, sent):
    processes = launch("forever", layout)
    until(lambda: list(Path("saved").glob("epoch=[1-9]*.ckpt")))
    assert len(survivors()) >= 3
    if sent == signal.SIGINT:  # a terminal sends it to the whole group
        os.killpg(processes[0].pid, sent)
    else:
        processes[0].send_signal(sent)
    until(lambda: all(process.poll() is not None for process in processes) and not survivors(), 90)
    for path in Path("saved").glob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        members = checkpoint["callbacks"]["humble_lightning.DeepEnsemble"]["members"]
        assert [member["global_step"] for member in members.values()] == [checkpoint["global_step"]] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("fault", "cause"), [("raises", "the member's own fault"), ("killed", "killed by SIGKILL")])
def test_a_failed_member_is_named_and_the_last_checkpoint_resumes(launch, layout, fault, cause):
    assert all(process.wait(300) for process in launch(fault, layout))
    output = Path("output.txt").read_text()
    assert "Ensemble member 1" in output or "Ensemble member 2" in output
    assert cause in output
    until(lambda: not survivors(), 60)
    if fault == "killed":
        assert len(finish(launch("resume", layout), f"resume-{max(LAYOUTS[layout])}.pt")["members"]) == 3


class Fault(Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch == 1 and self.kind == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        elif trainer.current_epoch == 1:
            batch[0].fill_(torch.nan)


@pytest.mark.parametrize(("kind", "cause"), [("memory", "separate fits"), ("nan", "turned NaN")])
def test_running_out_of_memory_and_diverging_are_named(kind, cause):
    with pytest.raises(MemberError, match=f"(?s)member 1 failed.*Traceback.*{cause}"):
        trainer(DeepEnsemble(2, callbacks=[Fault(kind)]), saver := ModelCheckpoint()).fit(Project(), datamodule=Data())
    trainer(ensemble := DeepEnsemble(2)).fit(Project(), datamodule=Data(), ckpt_path=saver.best_model_path)
    assert all(weight.isfinite().all() for weight in ensemble.states[1]["state_dict"].values())
    assert ensemble.states[1]["global_step"] == 16


def test_under_ddp_the_ensembles_curve_is_that_of_all_members_on_all_rows(launch):
    states = finish(launch("curves", "two ranks"), "curves-2.pt")["members"]
    inputs, labels = blobs(11, 2)
    module = Project().eval()
    probs = torch.stack([torch.func.functional_call(module, state, inputs).softmax(1) for state in states]).mean(0)
    with next(Path("logs").rglob("metrics.csv")).open() as file:
        (logged,) = filter(None, (row["ensemble/val_clean/nll"] for row in csv.DictReader(file)))
    assert float(logged) == pytest.approx(float(torch.nn.functional.nll_loss(probs.log(), labels)), abs=1e-5)
