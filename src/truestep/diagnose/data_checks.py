"""Checks of the examples themselves."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from truestep.contracts import Batch
from truestep.data.examples import ArrayExamples
from truestep.diagnose.probe import Finding, Probe
from truestep.tasks.classification import CrossEntropy
from truestep.tensors import tensors_in

MOST_IN_MEMORY, MOST_FETCHED = 100_000, 4000  # examples per split, so that the doctor takes seconds


def _how_many(probe: Probe, split: str) -> int:
    return MOST_IN_MEMORY if isinstance(probe.data.splits[split], ArrayExamples) else MOST_FETCHED


def values_in_batch(probe: Probe, batch: Batch, split: str = "train") -> Iterator[Finding]:
    for role, value in (("input", batch.inputs), ("target", batch.targets)):
        for tensor in tensors_in(value):
            if tensor.ndim and len(tensor) == len(batch) and not tensor.isfinite().all():
                row, *rest = (~tensor.isfinite()).nonzero()[0].tolist()
                column = f", column {', '.join(map(str, rest))}" if rest else ""
                place = probe.data.locate(split, int(batch.ids[row])) + column
                evidence = f"The {role} is {tensor[(row, *rest)]}, which is not finite."
                yield Finding("fatal", place, evidence, "Mend or remove that example.")
                return


def all_values(probe: Probe) -> Iterator[Finding]:
    classes = probe.data.spec.outputs or 0
    for split in probe.data.splits:
        for ids in probe.spread_ids(_how_many(probe, split), split).split(256):
            batch = probe.fetch(ids, split)
            found = list(values_in_batch(probe, batch, split))
            if isinstance(probe.task, CrossEntropy) and not found:
                labels = batch.targets.reshape(len(batch), -1)
                wrong = ((labels < 0) | (labels >= classes)) & (labels != probe.task.ignore_index)
                for row, column in wrong.nonzero()[:1].tolist():
                    evidence = (
                        f"The label {labels[row, column]} is out of range: 0 to {classes - 1}."
                    )
                    place = probe.data.locate(split, int(ids[row]))
                    found = [
                        Finding("fatal", place, evidence, "Mend it, or set task.ignore_index.")
                    ]
            if found:
                yield found[0]
                break


def _raw_inputs(probe: Probe, split: str) -> Iterator[tuple[int, np.ndarray]]:
    """Each example's inputs as one row, before augmentation where that is truestep's."""
    examples = probe.data.splits[split]
    for example in probe.spread_ids(_how_many(probe, split), split).tolist():
        if isinstance(examples, ArrayExamples):
            row = example if examples.rows is None else int(examples.rows[example])
            yield example, np.asarray(examples.inputs[row]).ravel()
        else:
            tensors = tensors_in(examples.fetch(torch.tensor([example]), 0).inputs)
            yield (
                example,
                torch.cat([torch.zeros(0), *(t.float().flatten() for t in tensors)]).numpy(),
            )


def splits_are_apart(probe: Probe) -> Iterator[Finding]:
    data = probe.data
    if data.spec.kind == "text" or data.splits.get("val") is data.splits["train"]:
        return
    seen: dict[int, int] = {}
    values: set[float] = set()
    for example, inputs in _raw_inputs(probe, "train"):
        seen[hash(inputs.tobytes())] = example
        if len(values) < 50:
            values.update(inputs[:1000].tolist())
    for split in [name for name in data.splits if name != "train"]:
        twins = [(e, seen.get(hash(inputs.tobytes()))) for e, inputs in _raw_inputs(probe, split)]
        if repeated := [(example, twin) for example, twin in twins if twin is not None]:
            # Inputs of a few possible values repeat by chance.
            is_leak = len(values) >= 50 and len(repeated) >= max(2, 0.01 * len(twins))
            yield Finding(
                "fault" if is_leak else "warning",
                data.locate(split, repeated[0][0]),
                f"{len(repeated):,} of {len(twins):,} {'validation' if split == 'val' else split} "
                "rows are also in the training set; this one equals "
                f"{data.locate('train', repeated[0][1])}.",
                "Remove the duplicates, or keep related rows in one split with data.group.",
            )


def no_column_gives_it_away(probe: Probe) -> Iterator[Finding]:
    batch = probe.data.splits["train"].fetch(probe.spread_ids(MOST_FETCHED), 0)
    inputs, targets = batch.inputs, batch.targets
    is_flat = isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.shape[1] > 1
    if not (is_flat and isinstance(targets, Tensor) and targets.numel() == len(batch) >= 30):
        return
    columns, targets = inputs.double() - inputs.double().mean(0), targets.flatten()
    if targets.is_floating_point():
        bases, limit = (targets.double() - targets.double().mean())[:, None], 0.998
    else:
        bases, limit = (targets[:, None] == targets.unique()).double(), 0.99
    if bases.shape[1] > len(batch) / 5:
        return
    # The share of each column's variance that the target explains.
    explained = ((bases.T @ columns).square() / bases.square().sum(0)[:, None]).sum(0)
    shares = (explained / columns.square().sum(0)).nan_to_num()
    if shares.max() > limit:
        column, names = int(shares.argmax()), probe.data.feature_names
        yield Finding(
            "fault",
            f"column {names[column] if names else column}",
            f"It gives the target away: the target explains {shares.max():.1%} of its variance.",
            "If it isn't known before the target is, leave it out (data.drop).",
        )
