"""A trained model, ready to use, and its predictions as arrays, tables or text."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.adapters.plan import Plan
from truestep.data.samplers import Examples
from truestep.data.spec import DataSpec
from truestep.data.text_files import plain_text
from truestep.data.tokens import decode_continuation, encode_text, read_new_text, tokenizer_of
from truestep.errors import UsageError, did_you_mean, listed
from truestep.models.mup import Scaling
from truestep.storage.files import atomic_write, write_text
from truestep.task import Batch, Progress, Task
from truestep.tasks.language_model import continue_tokens
from truestep.tasks.reduced_loss import ModelLoss
from truestep.utils.console import as_cell, nearby
from truestep.utils.devices import autocasting
from truestep.utils.randomness import new_generator
from truestep.utils.tensors import at_least_float32, main_output, tensors_in


@dataclass
class TrainedModel:
    """A checkpoint's model, with the task and the preprocessing that it was trained with."""

    model: nn.Module  # in evaluation mode, with the EMA's weights if the run had one
    task: Task
    spec: DataSpec
    plan: Plan
    device: torch.device
    batch_size: int
    progress: Progress  # of its checkpoint
    scaling: Scaling

    def run(self, batch: Batch) -> Any:
        if isinstance(self.task, ModelLoss):  # which would pass the dummy targets to the model
            batch = replace(batch, targets=None)
        with torch.no_grad(), autocasting(self.device, self.plan.needed_autocast):  # as validation
            return self.task.forward(self.model, self.at_saved_step(batch.to(self.device)))

    def at_saved_step(self, batch: Batch) -> Batch:
        """Give the batch the step and the progress at which the checkpoint was validated."""
        return replace(batch).at(self.progress)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        for ids in torch.arange(len(examples)).split(self.batch_size):
            yield self.plan.adapt_batch(examples.fetch(ids, 0))


def outputs_of(trained: TrainedModel, batches: Iterable[Batch], layer: str | None = None) -> Tensor:
    """Return the model's raw outputs, or those of the named layer."""
    if layer is None:
        outputs = torch.cat([main_output(trained.run(batch)).cpu() for batch in batches])
        return at_least_float32(outputs.detach())
    layers = {name: module for name, module in trained.model.named_modules() if name}
    if layer not in layers:
        raise UsageError(
            f"The model has no layer {layer!r}.{did_you_mean(layer, layers)} "
            f"It has {listed(list(layers), 200)}."
        )
    calls: list[Tensor] = []
    parts = []

    def keep(_module: Any, _inputs: Any, outputs: Any) -> None:
        # A copy, since the next layer may work in place.
        calls.append(next(tensors_in(outputs)).detach().to("cpu", torch.float32, copy=True))

    with layers[layer].register_forward_hook(keep):
        for batch in batches:
            trained.run(batch)
            if len(calls) != 1 or calls[0].shape[:1] != (len(batch),):
                raise UsageError(
                    f"The layer {layer} must run once "
                    f"and give a row for each of {len(batch)} examples, "
                    f"but its outputs had the shapes {[list(t.shape) for t in calls]}. "
                    "Name a layer inside or around it."
                )
            parts.append(calls.pop())
    return torch.cat(parts)


def write_predictions(
    path: Path, trained: TrainedModel, outputs: Tensor, layer: str | None, images: list[Path]
) -> None:
    """Write the outputs as they are to a .npy file, or else as a table with a row for each."""
    if path.suffix.lower() == ".npy":
        with atomic_write(path) as file:
            np.save(file, outputs.numpy())
        return
    files = {"file": [str(nearby(image)) for image in images]} if images else {}
    columns = _numbered_columns(layer, outputs) if layer else prediction_columns(trained, outputs)
    _write_table(path, files | columns)


def _write_table(path: Path, columns: dict[str, Sequence[Any]]) -> None:
    with atomic_write(path) as file:
        lines = io.TextIOWrapper(file, encoding="utf-8", newline="")
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(lines).writerows(map(as_cell, row) for row in rows)
        lines.detach()


def _numbered_columns(name: str, values: Tensor) -> dict[str, Any]:
    """Make a column of each output, numbered if there are several."""
    columns = values.reshape(len(values), -1).T.tolist()
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def prediction_columns(trained: TrainedModel, outputs: Tensor) -> dict[str, Any]:
    """Turn outputs into columns in the data's own labels or units."""
    spec = trained.spec
    if spec.task == "multilabel":
        return _multilabel_columns(spec, outputs.double().reshape(len(outputs), -1).sigmoid())
    if spec.labels is None or outputs[0].numel() == 1:
        values = outputs.double()
        values = values * values.new_tensor(spec.target_std) + values.new_tensor(spec.target_mean)
        if isinstance(names := spec.encoding.get("target"), list):
            return {f"prediction_{n}": c for n, c in zip(names, values.T.tolist(), strict=True)}
        return _numbered_columns("prediction", values)
    if outputs.ndim != 2:
        shape = list(outputs.shape)
        raise UsageError(f"Outputs of shape {shape} don't fit a table. Write a .npy file.")
    labels = [*spec.labels, *map(str, range(len(spec.labels), outputs.shape[1]))]
    by_label = zip(labels, outputs.double().softmax(1).T.tolist(), strict=True)
    predictions = [labels[number] for number in outputs.argmax(1).tolist()]
    return {"prediction": predictions} | {f"probability_{label}": c for label, c in by_label}


def _multilabel_columns(spec: DataSpec, probabilities: Tensor) -> dict[str, Any]:
    """Make a multilabel model's columns, with yes and no spelled as the data spells them."""
    labels = spec.labels or []
    answers = spec.encoding.get("answers") or [[0, 1]] * len(labels)
    decided, raw = {}, {}
    for label, words, column in zip(labels, answers, probabilities.T.tolist(), strict=True):
        decided[f"prediction_{label}"] = [words[probability > 0.5] for probability in column]
        raw[f"probability_{label}"] = column
    return decided | raw


def prompt_tokens(source: str, spec: DataSpec) -> list[int]:
    """Return the tokens of a prompt, which is typed text or the path of a file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (a prompt may begin with ~)
    is_file = os.path.isfile(path)  # noqa: PTH113 (or be too long for a path)
    prompt = read_new_text(path, spec) if is_file else source
    if not prompt:
        raise UsageError("The prompt is empty.")
    if tokenizer := tokenizer_of(spec.encoding):
        if not (tokens := tokenizer.encode(plain_text(prompt))):
            raise UsageError("The tokenizer finds no token in the prompt.")
        return tokens
    if "characters" in spec.encoding:
        characters = spec.encoding["characters"]
        return encode_text(plain_text(prompt), characters, "The prompt").tolist()
    words = prompt.replace(",", " ").split()
    if not words or not all(word.isdigit() and int(word) < (spec.outputs or 0) for word in words):
        fix = f"give numbers below {spec.outputs}, with spaces"
        raise UsageError(f"This model reads token ids: {fix}.")
    return [int(word) for word in words]


def as_batch(tokens: Tensor) -> Batch:
    return Batch(tokens, None, torch.arange(len(tokens)))


def write_continuation(
    path: Path, trained: TrainedModel, source: str, length: int, temperature: float, seed: int
) -> None:
    """Sample text that follows the prompt, and write both."""
    encoding, prompt = trained.spec.encoding, prompt_tokens(source, trained.spec)
    tokens = continue_tokens(
        lambda window: main_output(trained.run(as_batch(window))),
        prompt,
        length,
        encoding["context"],
        temperature,
        new_generator("sample", seed),
    )
    start, rest = decode_continuation(prompt, tokens, encoding)
    if path.suffix.lower() == ".csv":
        _write_table(path, {"prompt": [start], "prediction": [rest]})
    else:
        write_text(path, start + rest)
