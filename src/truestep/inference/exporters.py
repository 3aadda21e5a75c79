"""Exporting a model as a file, or a Hugging Face folder, and checking that it loads again."""

import io
import logging
import shutil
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

from truestep.errors import UsageError, listed, missing_extra
from truestep.inference.trained_model import TrainedModel
from truestep.models.mup import without_multipliers
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION
from truestep.task import Batch
from truestep.utils.calling import as_arguments
from truestep.utils.devices import autocasting
from truestep.utils.randomness import CPU, new_generator
from truestep.utils.tensors import are_equal, main_output

Inputs = tuple[Tensor, ...]
Loaded = Callable[..., Tensor]  # the model as it was read back from its file
SIDECAR = "truestep.json"
TRACED_AT, CHECKED_AT = 2, (1, 3, 8)  # torch.export would fix a dimension of size 1
TOLERANCE = 1e-4  # relative to the largest output


class _PositionalModel(nn.Module):
    """Wraps a model so that it takes tensors by position, and returns one tensor."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.model = trained.model
        self._call, self._at_saved_step = trained.task.forward, trained.at_saved_step
        self._keywords = [entry["keyword"] for entry in trained.spec.inputs]
        self._inputs_as, self._autocast = trained.plan.inputs_as, trained.plan.needed_autocast

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs: Any = tensors[0] if len(tensors) == 1 else tensors
        if all(self._keywords):
            inputs = dict(zip(self._keywords, tensors, strict=True))
        batch = Batch(as_arguments(inputs, self._inputs_as), None, tensors[0])
        with autocasting(CPU, self._autocast):
            return main_output(self._call(self.model, self._at_saved_step(batch)))


def export_model(trained: TrainedModel, file_format: str, path: Path) -> float:
    """Write the model if it matches the eager one, and return their largest difference."""
    if file_format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("--format onnx", "onnx")
    eager = _PositionalModel(trained).eval()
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
            first_lines = "\n".join(str(error).strip().splitlines()[:3])
            raise UsageError(
                f"This model can't be exported as {file_format} with a free batch size. "
                "Control flow that depends on values or on the batch size is the usual cause; "
                f"another --format may take it.\n{type(error).__name__}: {first_lines}"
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
    _write_sidecar(trained, sidecar_of(path))
    return difference


def _write_sidecar(trained: TrainedModel, path: Path) -> None:
    """Write the preprocessing and the labels, which an exported model doesn't hold."""
    stored = trained.plan.to_checkpoint(trained.spec)
    files.write_json(path, {"format_version": FORMAT_VERSION, **stored})


def sidecar_of(path: Path) -> Path:
    """Return the JSON file that goes with an exported model."""
    return path.with_name(f"{path.name}.json")


def _difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    return float((ours - theirs).abs().nan_to_num(float("inf")).max())


def _example(trained: TrainedModel, size: int) -> Inputs:
    """Make up a batch of inputs of this size."""
    generator, tensors = new_generator("export", size), []
    for entry in trained.spec.inputs:
        shape, dtype = (size, *entry["shape"]), getattr(torch, entry["dtype"])
        if dtype.is_floating_point:
            values = torch.randn(shape, generator=generator)
        else:  # ids and masks: values that training saw
            values = torch.randint(entry["min"], entry["max"] + 1, shape, generator=generator)
        tensors.append(values.to(dtype))
    return tuple(tensors)


def _program(eager: _PositionalModel, trained: TrainedModel) -> torch.export.ExportedProgram:
    """Call `torch.export`, with a dynamic batch size."""
    example, batch = _example(trained, TRACED_AT), Dim("batch")
    # Integer inputs with a second dimension are sequences, whose length stays free where it can.
    free = [
        {0: batch} | ({1: Dim.AUTO} if t.ndim > 1 and not t.is_floating_point() else {})
        for t in example
    ]
    return torch.export.export(eager, example, dynamic_shapes=(tuple(free),))


def _write_pt2(eager: _PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
    torch.export.save(_program(eager, trained), path)
    return torch.export.load(path).module()


def _write_torchscript(eager: _PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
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


def _write_onnx(eager: _PositionalModel, trained: TrainedModel, path: Path) -> Loaded:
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
    """Silence the exporters, which warn of deprecations and print graphs on failure."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def export_pretrained(
    trained: TrainedModel, folder: Path, construct: Callable[[], nn.Module]
) -> str:
    """Write a Hugging Face folder, check its weights, and return the call that loads it."""
    is_ours = (folder / SIDECAR).is_file()
    if folder.exists() and not (folder.is_dir() and (is_ours or not any(folder.iterdir()))):
        raise UsageError(f"--format hf writes a folder, but {folder} exists. Name a new one.")
    path = _path_of_pretrained(trained.model)
    model: Any = trained.model.get_submodule(path)
    if trained.scaling.attributes:
        raise UsageError(
            f"muP has changed {listed(list(trained.scaling.attributes), 2)}, which a Hugging Face "
            "folder can't hold. Use --format pt2, or train with the base model's head size."
        )
    if trained.scaling.multipliers:
        model = without_multipliers(trained.model, trained.scaling).get_submodule(path)
        model.config.tie_word_embeddings = False
    is_adapter = hasattr(model, "peft_config")
    draft = files.temporary_for(folder.absolute())
    try:
        model.save_pretrained(draft)
        if is_adapter:
            loaded = _with_adapters(construct().get_submodule(path), draft)
        else:
            loaded = type(model).from_pretrained(draft, dtype=model.dtype)
        _refuse_differences(model, loaded, is_adapter)
        for holder in (trained.model, trained.task):
            tokenizer: Any = getattr(holder, "tokenizer", None)
            if hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(draft)
        _write_sidecar(trained, draft / SIDECAR)
        _move_into(draft, folder)
    except OSError as error:
        raise files.WriteFailed(folder, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if is_adapter:
        return f"peft.PeftModel.from_pretrained(base_model, {str(folder)!r})"
    return f"{type(model).__name__}.from_pretrained({str(folder)!r})"


def _path_of_pretrained(model: nn.Module) -> str:
    """Name the module that has `save_pretrained` and all weights: the model, or a part of it."""
    count = len(list(model.parameters()))
    parts = {n: part for n, part in model.named_modules() if hasattr(part, "save_pretrained")}
    if not parts:
        raise UsageError(
            f"--format hf is for models of transformers or peft, and {type(model).__name__} "
            "has no save_pretrained. Use --format pt2."
        )
    name, part = next(iter(parts.items()))
    if len(inside := set(part.parameters())) < count:
        outside = [key for key, weight in model.named_parameters() if weight not in inside]
        raise UsageError(
            f"--format hf would save {name} alone, and lose {listed(outside, 4)}. Use --format pt2."
        )
    return name


def _with_adapters(fresh: Any, folder: Path) -> nn.Module:
    """Load the exported adapters into a fresh peft model."""
    from peft import load_peft_weights, set_peft_model_state_dict

    for name in fresh.peft_config:
        own_folder = folder / name if (folder / name).is_dir() else folder
        set_peft_model_state_dict(fresh, load_peft_weights(str(own_folder), "cpu"), name)
    return fresh


def _refuse_differences(model: nn.Module, loaded: nn.Module, is_adapter: bool) -> None:
    theirs = loaded.state_dict()
    differing = [
        key
        for key, ours in model.state_dict().items()
        if isinstance(ours, Tensor) and not (key in theirs and are_equal(ours, theirs[key]))
    ]
    if differing:
        cause = "The model has parts that its class doesn't build from its config."
        if is_adapter:
            cause = "That is outside the adapter: name what trains there in modules_to_save."
        raise UsageError(
            f"Loaded again, the export differs from the trained model in {listed(differing, 4)}, "
            f"so it was not written. {cause}"
        )


def _move_into(draft: Path, folder: Path) -> None:
    """Move the draft in, and delete an earlier export's files, which a library might prefer."""
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("model*.safetensors*", "adapter_*", "config.json"):
        for outdated in folder.glob(pattern):
            outdated.unlink()
    shutil.copytree(draft, folder, copy_function=shutil.move, dirs_exist_ok=True)
