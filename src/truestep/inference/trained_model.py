"""A trained model, ready to use, and its predictions as arrays, tables or text."""

import csv
import io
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
from truestep.data.tokens import encode_text, plain_text, spell
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.files import atomic_write, write_text
from truestep.task import Batch, Task
from truestep.tasks.language_model import continue_tokens
from truestep.tasks.model_loss import ModelLoss
from truestep.utils.console import as_cell
from truestep.utils.randomness import new_generator
from truestep.utils.tensors import at_least_float32, main_output, tensors_in


@dataclass
class TrainedModel:
    model: nn.Module  # in evaluation mode, with the EMA's weights if the run had one
    task: Task
    spec: DataSpec
    plan: Plan
    device: torch.device
    batch_size: int
    step: int  # of its checkpoint
    total_steps: int

    def run(self, batch: Batch) -> Any:
        if isinstance(self.task, ModelLoss):  # which would give the model the stand-in targets
            batch = replace(batch, targets=None)
        with torch.no_grad():  # as in validation
            return self.task.forward(self.model, self.at_saved_step(batch.to(self.device)))

    def at_saved_step(self, batch: Batch) -> Batch:
        """Give the batch the step and the progress at which the checkpoint was validated."""
        return replace(batch, step=self.step, progress=self.step / self.total_steps)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        for ids in torch.arange(len(examples)).split(self.batch_size):
            yield self.plan.adapt_batch(examples.fetch(ids, 0))


def outputs_of(trained: TrainedModel, batches: Iterable[Batch], layer: str | None) -> Tensor:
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


def write_array(path: Path, values: Tensor) -> None:
    with atomic_write(path) as file:
        np.save(file, values.numpy())


def write_table(path: Path, columns: dict[str, Sequence[Any]]) -> None:
    with atomic_write(path) as file:
        lines = io.TextIOWrapper(file, encoding="utf-8", newline="")
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(lines).writerows(map(as_cell, row) for row in rows)
        lines.detach()


def numbered_columns(name: str, values: Tensor) -> dict[str, Any]:
    """Make a column of each output, numbered if there are several."""
    columns = values.reshape(len(values), -1).T.tolist()
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def prediction_columns(trained: TrainedModel, outputs: Tensor) -> dict[str, Any]:
    """Turn outputs into columns in the data's own labels or units."""
    spec = trained.spec
    if spec.task == "multilabel":
        return _answers(spec, outputs.double().reshape(len(outputs), -1).sigmoid())
    if spec.labels is None or outputs[0].numel() == 1:
        std, mean = (
            outputs.new_tensor(v, dtype=torch.float64) for v in (spec.target_std, spec.target_mean)
        )
        values = outputs.double() * std + mean
        if isinstance(names := spec.encoding.get("target"), list):
            return {f"prediction_{n}": c for n, c in zip(names, values.T.tolist(), strict=True)}
        return numbered_columns("prediction", values)
    if outputs.ndim != 2:
        shape = list(outputs.shape)
        raise UsageError(f"Outputs of shape {shape} don't fit a table. Write a .npy file.")
    labels = [*spec.labels, *map(str, range(len(spec.labels), outputs.shape[1]))]
    chances = zip(labels, outputs.double().softmax(1).T.tolist(), strict=True)
    predictions = [labels[number] for number in outputs.argmax(1).tolist()]
    return {"prediction": predictions} | {f"probability_{label}": c for label, c in chances}


def _answers(spec: DataSpec, chances: Tensor) -> dict[str, Any]:
    """Make a multilabel model's columns, with yes and no spelled as the data spells them."""
    labels = spec.labels or []
    answers = spec.encoding.get("answers") or [[0, 1]] * len(labels)
    predictions, probabilities = {}, {}
    for label, words, column in zip(labels, answers, chances.T.tolist(), strict=True):
        predictions[f"prediction_{label}"] = [words[chance > 0.5] for chance in column]
        probabilities[f"probability_{label}"] = column
    return predictions | probabilities


def prompt_tokens(prompt: str, trained: TrainedModel) -> list[int]:
    spec = trained.spec
    if not prompt:
        raise UsageError("The prompt is empty.")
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
    path: Path, trained: TrainedModel, prompt: list[int], length: int, temperature: float, seed: int
) -> None:
    """Sample text that follows the prompt, and write both."""
    encoding = trained.spec.encoding
    tokens = continue_tokens(
        lambda window: main_output(trained.run(as_batch(window))),
        prompt,
        length,
        encoding["context"],
        temperature,
        new_generator("sample", seed),
    )
    start, rest = spell(prompt, encoding), spell(tokens, encoding)
    if path.suffix.lower() == ".csv":
        write_table(path, {"prompt": [start], "prediction": [rest]})
    else:
        write_text(path, start + rest)
