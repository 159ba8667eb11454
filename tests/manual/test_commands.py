"""Runs the manual's commands on small files of the names that it uses. Those that download are only checked."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from humble_lightning import Digits
from humble_lightning.cli import main
from humble_lightning.cli.configs import SHIPPED
from humble_lightning.cli.runs import Run
from tests.cli.commands import humble, newest, summary
from tests.helpers import photo_folders
from tests.manual.blocks import PAGES, ROOT, blocks

DOWNLOADS = re.compile(r"--config cifar10|humble study (published|best|fine_tuned)")
SHORTENED = {"fit": ["--trainer.max_epochs", "2"], "learn": ["--trainer.max_steps", "2"]}
ALL = {f"{page.stem}-{number}": block for page in PAGES for number, block in enumerate(blocks(page, "bash"))}
RUNNABLE = [name for name, block in ALL.items() if re.search("^humble ", block, re.M) and not DOWNLOADS.search(block)]


def commands(block):
    return [words for line in block.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def write_table(path, columns):
    np.savetxt(
        path, np.random.default_rng(0).random((200, len(columns))), "%.4f", ",", header=",".join(columns), comments=""
    )


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        # The names' lengths seed the photos, so that no two folders share one.
        for name in ("photos", "later_photos", "labelled", "pool", "new_photos", "other_photos/"):
            photo_folders(name, ["cat", "dog"], count=40)
        esol = yaml.safe_load((SHIPPED / "data/esol.yaml").read_text())["data"]["init_args"]
        for name in ("esol.csv", "molecules.csv"):
            write_table(name, [*esol["features"], esol["name"], esol["target"]])
        for name in ("table.csv", "new.csv"):
            write_table(name, ["cement", "water", "strength"])
        digits = Digits().content
        images, labels = digits.inputs, digits.targets
        np.savez(
            "mnist.npz",
            train_images=images[:300],
            train_labels=labels[:300],
            test_images=images[300:600],
            test_labels=labels[300:600],
        )
        for seed in (0, 1):
            humble(f"fit --config folders --data.path photos --trainer.max_epochs 1 --seed_everything {seed}")
            humble(f"test --ckpt_path {newest('*.ckpt')}")
        shutil.copy(newest("predictor.pt"), ".")
        shutil.copy(ROOT / "examples/project.py", ".")
        humble("fit --model project.Classifier --data project.Handwriting --trainer.max_epochs 1")
        shutil.copy(newest("*.ckpt"), "last.ckpt")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNABLE)
def test_a_block_of_commands_runs(name, readers_files):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    if "humble fit" in ALL[name]:
        shutil.rmtree("lightning_logs")
    for program, command, *options in commands(ALL[name]):
        if program == "humble":
            options = [str(next(Path().glob(each))) if "*" in each else each for each in options]
            no_download = ["--model.backbone", "residual"] if {"pretrained", "vit"} & set(options) else []
            main([command, *options, *SHORTENED.get(command, []), *no_download])
            if "--output" in options:
                assert Path(options[options.index("--output") + 1]).exists()


@pytest.mark.slow
def test_the_config_and_the_study_on_the_page_of_the_command_line_run(readers_files):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    config, study = blocks(ROOT / "docs/command-line.md", "yaml")
    Path("config.yaml").write_text(config)
    humble(f"test --ckpt_path {next(Path('lightning_logs/version_0').rglob('*.ckpt'))} --config config.yaml")
    assert {"adaptive", "ood", "noise", "blur"} <= summary()["conditions"].keys()
    Path("study.yaml").write_text(study)
    humble("study study.yaml --trainer.max_epochs 1")
    assert summary()["draws"] == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, block in ALL.items() if re.search(r"humble fit .*cifar10", block)])
def test_a_fit_that_would_download_has_valid_options(name):
    for words in commands(ALL[name]):
        if "fit" in words:
            settings = Run("fit", words[words.index("fit") + 1 :]).settings
            assert settings.data.class_path == "humble_lightning.CIFAR10"


def test_the_scripts_options_targets_and_studies_that_commands_name_exist():
    targets = (ROOT / "Makefile").read_text()
    for program, first, *rest in (words for block in ALL.values() for words in commands(block)):
        if program == "make":
            assert f"\n{first}:" in targets
        elif program.endswith("python"):
            source = (ROOT / first).read_text()
            assert all(f'"{each}"' in source for each in rest if each.startswith("--")), first
        elif first == "study":
            assert (SHIPPED / f"studies/{rest[0]}.yaml").exists()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                    page.name
                )
