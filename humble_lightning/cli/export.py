"""``humble export``: a saved predictor as ONNX."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser
from torch import nn

from humble_lightning.cli.configs import with_public_names
from humble_lightning.deployment.export import export_onnx
from humble_lightning.deployment.predictor_file import load_predictor
from humble_lightning.files import claimed
from humble_lightning.trainer.annotations import lenient_annotations


@lenient_annotations()
def main(command: str, arguments: Sequence[str]) -> None:
    """Writes the ONNX file, and prints its path and the names of its outputs."""
    parser = ArgumentParser(prog="humble export", description="Write a predictor, gate included, as checked ONNX.")
    parser.add_argument("predictor", help="The predictor.pt that testing saved.")
    parser.add_argument("--output", help="Beside the predictor by default. Numbered if it exists.")
    parser.add_subclass_arguments(nn.Module, "model", required=False, help="Your own module, if it was made from one.")
    settings = parser.parse_args([with_public_names(argument) for argument in arguments])
    options = parser.instantiate(settings)

    predictor = load_predictor(options.predictor, options.get("model"))
    with claimed(options.output or Path(options.predictor).with_suffix(".onnx")) as path:
        names = export_onnx(predictor, path)
    print(f"Wrote {path}, which gives the predictor's answers in onnxruntime. Its outputs are {', '.join(names)}.")
