"""Exporting a model to a file that runs without truestep, and checking that file."""

import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from truestep.errors import UsageError, missing_extra
from truestep.inference.trained_model import TrainedModel
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION
from truestep.task import Batch
from truestep.utils.calling import as_arguments
from truestep.utils.randomness import new_generator
from truestep.utils.tensors import main_output

Inputs = tuple[Tensor, ...]
Loaded = Callable[..., Tensor]  # the model as it was read back from its file
TRACED_AT, CHECKED_AT = 2, (1, 3, 8)  # torch.export would fix a dimension of size 1
TOLERANCE = 1e-4  # relative to the largest output


class PositionalModel(nn.Module):
    """Tensors in, by position, and the one tensor of predictions out."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.model = trained.model
        self._call, self._in_time = trained.task.forward, trained.in_time
        self._keywords = [entry["keyword"] for entry in trained.spec.inputs]
        self._inputs_as = trained.spec.encoding.get("inputs_as")

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs: Any = tensors[0] if len(tensors) == 1 else tensors
        if all(self._keywords):
            inputs = dict(zip(self._keywords, tensors, strict=True))
        inputs = as_arguments(inputs, self._inputs_as)
        return main_output(self._call(self.model, self._in_time(Batch(inputs, None, tensors[0]))))


def export_model(trained: TrainedModel, file_format: str, path: Path) -> float:
    """Returns the largest difference from the eager model. A file that differs is not kept."""
    if file_format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("--format onnx", "onnx")
    eager = PositionalModel(trained).eval()
    with torch.no_grad(), _quietly(), tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, f"model.{file_format}")
        try:
            run = WRITERS[file_format](eager, trained, draft)
            examples = [_example(trained, size) for size in CHECKED_AT]
            if trained.spec.kind == "text":  # shorter sequences must work too
                tokens = examples[1][0]
                examples.append((tokens[:, : max(1, tokens.shape[1] // 2)],))
            pairs = [(run(*inputs), eager(*inputs)) for inputs in examples]
        except Exception as error:
            raise UsageError(
                f"This model can't be exported as {file_format} with a free batch size. "
                "Control flow that depends on values or on the batch size is the usual cause; "
                f"another --format may take it.\n{type(error).__name__}: {_first_lines(error)}"
            ) from error
        difference = max(_difference(ours, theirs) for ours, theirs in pairs)
        if not difference <= TOLERANCE * max(1.0, *(float(t.abs().max()) for _, t in pairs)):
            raise UsageError(
                f"The exported model differs from the eager one by {difference:.3g} "
                f"at the batch sizes {CHECKED_AT}, so it was not written. "
                "Does forward draw random numbers, or branch on values or on the batch size?"
            )
        with files.atomic_write(path) as file:
            file.write(draft.read_bytes())
    sidecar = {"format_version": FORMAT_VERSION, **trained.spec.to_checkpoint()}
    files.write_json(sidecar_of(path), sidecar)
    return difference


def sidecar_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _first_lines(error: Exception) -> str:
    return "\n".join(str(error).strip().splitlines()[:3])


def _difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    return float((ours - theirs).abs().nan_to_num(float("inf")).max())


def _example(trained: TrainedModel, size: int) -> Inputs:
    generator, tensors = new_generator("export", size), []
    for entry in trained.spec.inputs:
        shape, dtype = (size, *entry["shape"]), getattr(torch, entry["dtype"])
        if dtype.is_floating_point:
            values = torch.randn(shape, generator=generator)
        else:  # ids and masks: values that training saw
            values = torch.randint(entry["min"], entry["max"] + 1, shape, generator=generator)
        tensors.append(values.to(dtype))
    return tuple(tensors)


def _program(eager: PositionalModel, trained: TrainedModel) -> torch.export.ExportedProgram:
    example, batch = _example(trained, TRACED_AT), Dim("batch")
    # Whole numbers with a second dimension are sequences, whose length stays free where it can.
    free = [
        {0: batch} | ({1: Dim.AUTO} if t.ndim > 1 and not t.is_floating_point() else {})
        for t in example
    ]
    return torch.export.export(eager, example, dynamic_shapes=(tuple(free),))


def _write_pt2(eager: PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
    torch.export.save(_program(eager, trained), path)
    return torch.export.load(path).module()


def _write_torchscript(eager: PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
    example = _example(trained, TRACED_AT)
    try:  # a script keeps the branches that a trace would lose
        module = torch.jit.script(trained.model)
        torch.jit.save(module, path)
        is_same = torch.equal(module(*example), eager(*example))
    except Exception:
        is_same = False
    if not is_same:
        torch.jit.save(torch.jit.trace(eager, example), path)
    return torch.jit.load(path)


def _write_onnx(eager: PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
    import onnxruntime

    entries = trained.spec.inputs
    defaults = [f"input{i}" for i in range(len(entries))] if len(entries) > 1 else ["input"]
    names = [entry["keyword"] or name for entry, name in zip(entries, defaults, strict=True)]
    naming: dict[str, Any] = {"input_names": names, "output_names": ["output"]}
    program = _program(eager, trained)
    torch.onnx.export(program, (), path, external_data=False, verbose=False, **naming)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        given = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        used = {entry.name: given[entry.name] for entry in session.get_inputs()}
        return torch.from_numpy(session.run(None, used)[0])

    return run


WRITERS = {"pt2": _write_pt2, "torchscript": _write_torchscript, "onnx": _write_onnx}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of deprecations and of absent packages, and print graphs on failure."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
