"""A whole Predictor, gate included, as ONNX."""

import itertools
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import CALL_ERRORS
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import sharing_copy
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs, map_tensors, named_tensors, take_rows, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic

SIZE_LIMIT = 2**31
MOST_POSITIONS_PER_TIE = 1000
LEFT_OUT = ("log_probs", "unscaled_log_probs", "draw_means", "draw_variances", "real")


class _Flat(nn.Module):
    """ONNX takes and returns flat lists of tensors."""

    def __init__(self, predictor: Predictor, like: Inputs) -> None:
        super().__init__()
        self.predictor = predictor
        self.layout = map_tensors(lambda _: torch.empty(0), like)

    def answer(self, *tensors: Tensor) -> dict[str, Tensor]:
        remaining = iter(tensors)
        fields = self.predictor(map_tensors(lambda _: next(remaining), self.layout))._asdict()
        return {name: value for name, value in fields.items() if value is not None and name not in LEFT_OUT}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.answer(*tensors).values())


@torch.no_grad()
def export_onnx(predictor: Predictor, path: str | Path, example: Inputs | None = None) -> list[str]:
    """Writes ``path`` only if onnxruntime then gives the Predictor's answers.

    Args:
        predictor: A Predictor on any device, where it stays.
        path: The file to write.
        example: Real inputs to trace and check with. Made-up ones by default.

    Returns:
        The names of the model's outputs.
    """
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise HumbleError(f"Export needs {error.name}. Install this package with its [onnx] extra.") from error
    if not predictor.inputs.cuttable:
        raise HumbleError(
            "ONNX export needs inputs with one row for each example along their first axis. Graphs lack that."
        )
    if sum({id(weight): weight.nbytes for weight in predictor.draws.all_weights()}.values()) > SIZE_LIMIT:
        raise HumbleError("The draws' weights exceed ONNX's limit of 2 GB for one file. Use fewer samples.")
    predictor = sharing_copy(predictor).cpu()
    example = predictor.inputs.example(7) if example is None else to_device(example, "cpu")
    vectorised = [part for part in predictor.modules() if isinstance(part, NetworkDraws) and part.plan["vectorise"]]
    if vectorised:
        with suppress(HumbleError):
            return _write(predictor, path, example)
    # Under vmap, many operations fix a size that should stay free. A loop over the draws makes a larger graph.
    for part in vectorised:
        part.plan = part.plan | {"vectorise": False}
    return _write(predictor, path, example)


def _write(predictor: Predictor, path: str | Path, example: Inputs) -> list[str]:
    import onnxruntime

    flat = _Flat(predictor, example).eval()
    traced = named_tensors(take_rows(example, [0, -1, 0]))
    names = list(flat.answer(*traced.values()))
    rows = torch.export.Dim.DYNAMIC
    free = {name: seen["shape"] for name, seen in predictor.inputs.tensors.items()}
    shapes = tuple(
        {0: rows} | {axis: torch.export.Dim.AUTO for axis, size in enumerate(free.get(name, []), 1) if size is None}
        for name in traced
    )
    with _quiet():
        try:
            program = torch.export.export(flat, tuple(traced.values()), dynamic_shapes=(shapes,), strict=False)
            # Its checks of types cannot run on vectorised draws, and ONNX would drop them anyway.
            check = torch.ops.aten._assert_tensor_metadata.default
            for node in program.graph.find_nodes(op="call_function", target=check):
                program.graph.erase_node(node)
            program.graph_module.recompile()
            model = torch.onnx.export(program, input_names=list(traced), output_names=names, verbose=False)
        except HumbleError:
            raise
        except Exception as error:  # torch has no one error for an operation that it cannot export
            while torch._C._functorch.peek_interpreter_stack():  # a failure inside vmap leaves the process in it
                torch._C._functorch._vmap_decrement_nesting()
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise HumbleError(f"This predictor cannot be written as ONNX: {cause}") from error
    assert model is not None
    model.model.metadata_props["names"] = json.dumps(predictor.task.names)
    model.model.metadata_props["input_format"] = json.dumps(predictor.info.get("input_format"))
    with atomic(path) as scratch:
        scratch.write_bytes(model.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        for inputs in (example, take_rows(example, [0]), *_other_lengths(predictor, example)):
            tensors = named_tensors(inputs)
            fed = {entry.name: tensors[entry.name].numpy() for entry in session.get_inputs()}
            try:
                exported = dict(zip(names, map(torch.from_numpy, session.run(names, fed)), strict=True))
            except Exception as error:  # onnxruntime's errors have no common base
                sizes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                raise HumbleError(
                    f"The exported model fails on inputs of shape {sizes}, which the predictor takes, so it was not "
                    f"written. The exporter has fixed a size that varies: {str(error).splitlines()[0]}"
                ) from error
            _compare(exported, flat.answer(*tensors.values()), predictor.threshold)
    return names


def _other_lengths(predictor: Predictor, example: Inputs) -> Iterator[Inputs]:
    """The example, one shorter and one longer along each free axis of the inputs whose shape has varied."""
    tensors = named_tensors(example)
    # A file of version 1 does not say, so any free axis may have.
    varied = {name: seen["shape"] for name, seen in predictor.inputs.tensors.items() if seen.get("varied", True)}
    axes = {axis for shape in varied.values() for axis, size in enumerate(shape, 1) if size is None}
    for axis, change in itertools.product(sorted(axes), (-1, 1)):
        resized = {}
        for name, shape in varied.items():
            if axis <= len(shape) and shape[axis - 1] is None:
                length = tensors[name].shape[axis]
                places = torch.arange(max(1, length + change)).clamp(max=length - 1)
                resized[id(tensors[name])] = tensors[name].index_select(axis, places)
        inputs = map_tensors(lambda tensor, resized=resized: resized.get(id(tensor), tensor), example)  # type: ignore[misc]
        with suppress(*CALL_ERRORS):  # the network itself may take no other size there
            predictor(inputs)
            yield inputs


def _compare(exported: dict[str, Tensor], original: dict[str, Tensor], threshold: float) -> None:
    clear = ~original["score"].isclose(torch.tensor(threshold).to(original["score"]), rtol=1e-3)
    for name, expected in original.items():
        if expected.is_floating_point():
            agrees = nearly_equal(exported[name], expected) or exported[name].allclose(expected, 0, 1e-5, True)
        else:
            # Among many positions, a few lie within rounding of a tie.
            differing = (exported[name][clear] != expected[clear]).sum()
            agrees = bool(differing <= expected.numel() // MOST_POSITIONS_PER_TIE)
        if not agrees:
            raise HumbleError(f"The exported model's {name} differs from the predictor's, so it was not written.")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals at length."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
