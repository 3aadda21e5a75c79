"""Checks of the examples, and of whether the model gets all their inputs. Each yields findings."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from truestep.adapters.probe import Probe
from truestep.adapters.trace import root_mean_square, tracing
from truestep.data.dataset_examples import TARGET_KEYS, DatasetExamples, digest_of_batch
from truestep.data.examples import ArrayExamples, is_made_on_demand, unwrapped
from truestep.data.spec import Data
from truestep.data.streams.splits import stream_of
from truestep.doctor.findings import Finding
from truestep.errors import UsageError
from truestep.state.reachable import Reachable, held_by
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.utils.calling import forward_signature
from truestep.utils.tensors import all_finite, is_dense, magnitude, tensors_in

MOST_IN_MEMORY, MOST_FETCHED = 100_000, 4000  # examples per split, so that the doctor takes seconds


def _sample_ids(probe: Probe, split: str) -> Tensor:
    """Return as many ids of a split as can be read within seconds."""
    examples = probe.data.splits[split]
    is_array = isinstance(unwrapped(examples), ArrayExamples) and not is_made_on_demand(examples)
    return probe.spread_ids(MOST_IN_MEMORY if is_array else MOST_FETCHED, split)


def values_in_batch(probe: Probe, batch: Batch, split: str = "train") -> Iterator[Finding]:
    """Find an input or target that is not finite."""
    for role, value in (("input", batch.inputs), ("target", batch.targets)):
        for tensor in tensors_in(value):
            if tensor.shape[:1] == (len(batch),) and not all_finite(tensor):
                if _has_finite_loss(probe, batch):
                    return
                row, *rest = (~tensor.isfinite()).nonzero()[0].tolist()
                column = f", column {', '.join(map(str, rest))}" if rest else ""
                place = probe.data.locate(split, int(batch.ids[row])) + column
                evidence = f"The {role} is {tensor[(row, *rest)]}, which is not finite."
                yield Finding("fatal", place, evidence, "Fix or remove that example.")
                return


def _has_finite_loss(probe: Probe, batch: Batch) -> bool:
    """Return whether the loss is finite. If so, NaN or infinity in the data is a mask."""
    with probe.sandbox(training=False):
        return all_finite(probe.mean_loss(batch))


def _labels_in_batch(probe: Probe, batch: Batch, split: str) -> Iterator[Finding]:
    """Find a label that is out of range."""
    if not isinstance(probe.task, CrossEntropy) or probe.task.soft_axis is not None:
        return
    classes, labels = probe.data.spec.outputs or 0, batch.targets
    wrong = ((labels < 0) | (labels >= classes)) & (labels != probe.task.ignore_index)
    if wrong.any():
        place = f"a batch of the {split} split"
        if len(labels) == len(batch):  # not so for the nodes of graphs
            place = probe.data.locate(split, int(batch.ids[wrong.nonzero()[0, 0]]))
        evidence = f"The label {labels[wrong][0]} is out of range: 0 to {classes - 1}."
        yield Finding("fatal", place, evidence, "Fix it, or set task.ignore_index.")


def all_values(probe: Probe) -> Iterator[Finding]:
    """Look for bad values and labels in a large sample of every split."""
    for split in probe.data.splits:
        for ids in _sample_ids(probe, split).split(256):
            batch = probe.fetch(ids, split)
            not_finite = next(values_in_batch(probe, batch, split), None)
            if first := not_finite or next(_labels_in_batch(probe, batch, split), None):
                yield first
                break


def inputs_are_scaled(probe: Probe) -> Iterator[Finding]:
    """Find inputs far from unit scale at the first layer with weights, or huge targets."""
    with probe.sandbox(training=True), tracing(probe.model, root_mean_square) as trace:
        batch = probe.batch()
        probe.outputs(batch)
    weighted = (c for c in trace.calls if any(p.ndim > 1 for p in c.module.parameters(False)))
    first = next(weighted, None)
    inputs = [t for t in tensors_in(batch.inputs) if t.ndim > 1 and is_dense(t)]
    if first and inputs and (size := magnitude(first.inputs[:1])) and not 1e-3 < size < 30:
        place = "the inputs"
        if inputs[0].ndim == 2 and size > 1:
            column = int(inputs[0].float().abs().mean(0).argmax())
            names = probe.data.feature_names
            place = f"the inputs, most of all column {names[column] if names else column}"
        evidence = f"They reach {first.place} on a scale of {size:.3g}, where about 1 is expected."
        fix = "Standardise them: subtract the mean, divide by the spread."
        yield Finding("fault", place, evidence, fix)
    if isinstance(probe.task, Regression) and (size := magnitude(batch.targets)) > 100:
        evidence = f"Their scale is {size:.3g}, which an untrained model takes long to reach."
        yield Finding("warning", "the targets", evidence, "Standardise them, as data=csv does.")


def held_out_sets_fit(probe: Probe) -> Iterator[Finding]:
    """Find a held-out set that the model can't take, before it fails at the end of training."""
    for split in [name for name in probe.data.splits if name != "train"]:
        if (error := _error_in_evaluating(probe, split)) is None:
            continue
        if _error_in_evaluating(probe, "train") is None:
            evidence = f"It can't be evaluated, unlike train. {type(error).__name__}: {error}"
            fix = "Give it the shapes and the labels of the training set."
            yield Finding("fatal", f"the {split} split", evidence, fix)
        return


def _error_in_evaluating(probe: Probe, split: str) -> Exception | None:
    with probe.sandbox(training=False):
        try:
            probe.evaluate([probe.batch(split=split)])
        except UsageError:
            raise
        except Exception as error:
            return error
    return None


def _raw_inputs(probe: Probe, split: str) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each example's inputs as one row, before any augmentation of truestep's."""
    examples = unwrapped(probe.data.splits[split])
    for example in _sample_ids(probe, split).tolist():
        if isinstance(examples, ArrayExamples):
            row = example if examples.rows is None else int(examples.rows[example])
            yield example, np.asarray(examples.inputs[np.array([row])]).ravel()
        else:
            tensors = tensors_in(examples.fetch(torch.tensor([example]), 0).inputs)
            flat = [tensor.double().flatten() for tensor in tensors if is_dense(tensor)]
            yield example, torch.cat([torch.zeros(0), *flat]).numpy()


def splits_are_apart(probe: Probe) -> Iterator[Finding]:
    """Find held-out examples that are also in the training set."""
    data = probe.data
    if data.spec.kind == "text" or data.splits.get("val") is data.splits["train"]:
        return

    def key_of(split: str, example: int, inputs: np.ndarray) -> int:
        """Prefer a table's own cells, since rare words are all encoded alike."""
        has_cells = data.row_keys.keys() == data.splits.keys()
        return int(data.row_keys[split][example]) if has_cells else hash(inputs.tobytes())

    seen: dict[int, int] = {}  # a training example, by the hash of its inputs
    values: set[float] = set()  # some of the distinct values in the inputs
    for example, inputs in _raw_inputs(probe, "train"):
        seen[key_of("train", example, inputs)] = example
        if len(values) < 50:
            values.update(inputs[:1000].tolist())
    for split in [name for name in data.splits if name != "train"]:
        matches = [(e, seen.get(key_of(split, e, own))) for e, own in _raw_inputs(probe, split)]
        repeated = [(example, match) for example, match in matches if match is not None]
        if values and repeated:
            # Inputs of a few possible values repeat by chance.
            is_leak = len(values) >= 50 and len(repeated) >= max(2, 0.01 * len(matches))
            example, match = repeated[0]
            name = "validation" if split == "val" else split
            yield Finding(
                "fault" if is_leak else "warning",
                data.locate(split, example),
                f"{len(repeated):,} of {len(matches):,} {name} rows are also in the training set; "
                f"this one equals {data.locate('train', match)}.",
                "Remove the duplicates, or keep related rows in one split with data.group.",
            )


def no_column_gives_it_away(probe: Probe) -> Iterator[Finding]:
    """Find an input column that the target explains almost entirely."""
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


def collate_keeps_its_items(probe: Probe) -> Iterator[Finding]:
    """Find a collate function that returns one of its items, as where each is a ready batch."""
    examples = unwrapped(probe.data.splits["train"])
    if not (isinstance(examples, DatasetExamples) and examples.collate):
        return
    if probe.setup.batch_size > 1 and len(ids := probe.spread_ids(3)) == 3:
        parts = [examples.fetch(part, 0) for part in (ids, ids[:1], ids[1:], ids[1:2])]
        digests = [digest_of_batch(part) for part in parts]
        if digests[0] == digests[1] != digests[2] == digests[3]:
            evidence = "It returns the first of its items, so the others would count for nothing."
            fix = "If each item is a ready batch, set trainer.batch_size=1."
            yield Finding("fatal", "data.collate", evidence, fix)


def refuse_data_that_holds_the_model(probe: Probe, *, has_workers: bool) -> None:
    """Raise if a stream, or a dataset in a worker, would be read with a copy of the model."""
    trainable = {weight for weight in probe.model.parameters() if weight.requires_grad}
    _refuse_sampler_that_follows_training(probe, trainable)
    for split, examples in probe.data.splits.items():
        source, stream = unwrapped(examples), stream_of(examples)
        if stream:
            found = Reachable({"dataset": stream.dataset})
        elif has_workers and isinstance(source, DatasetExamples):
            found = Reachable({"dataset": source.dataset})
        else:
            continue
        if names := [name for name, tensor in found.tensors.items() if tensor in trainable]:
            how = "A stream is copied and read ahead" if stream else "A worker gets a copy"
            raise UsageError(
                f"The {split} data holds the model that is trained ({names[0]}). {how}, so it "
                "wouldn't see the current weights. Call the model in a Task's forward instead, or "
                "give the data a frozen copy."
            )


def _refuse_sampler_that_follows_training(probe: Probe, trainable: Collection[Tensor]) -> None:
    if not (samplers := probe.data.own_state.samplers):
        return
    datasets = held_by({"sampler": samplers[0]}, Dataset)
    sees_model = any(
        t in trainable for t in Reachable({"it": samplers}, skipped=datasets).tensors.values()
    )
    # What the model or the task can reach of a sampler is saved with them, and put back by checks.
    in_task = Reachable({"model": probe.model, "task": probe.task}).owners.values()
    if sees_model or any(owner is sampler for owner in in_task for sampler in samplers):
        raise UsageError(
            "The DataLoader's sampler is tied to the model or the task, but an epoch's order must "
            "follow from the seed and the epoch alone, or no resume could find it again. "
            "Let it change through set_epoch, or weigh the examples in the task's loss."
        )


def source_cautions(data: Data) -> Iterator[Finding]:
    """Turn what the data source noticed while reading into findings."""
    return (Finding("fault" if one.name else "warning", *one) for one in data.cautions)


class _Unusable:
    """Stands in for an input, and fails wherever it is used."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def unused_inputs(probe: Probe) -> list[str]:
    """Return the keys of a dict batch without which training and validation run all the same."""
    inputs = probe.batch(2).inputs
    keys = list(inputs) if isinstance(inputs, dict) and len(inputs) > 1 else []
    return [key for key in keys if _runs_without(probe, key)]


def _runs_without(probe: Probe, key: str) -> bool:
    batch = probe.batch(2)
    batch.inputs = batch.inputs | {key: _Unusable()}
    return all(
        probe.succeeds(lambda p: p.train_or_validate(batch), training=on) for on in (True, False)
    )


def meant_argument(probe: Probe, key: str) -> str | None:
    """Return an unfilled argument of the model whose name is nearly this key."""
    inputs, parameters = probe.batch(1).inputs, forward_signature(probe.model).parameters
    empty = [name for name, p in parameters.items() if p.default is not p.empty]
    empty = [name for name in empty if name not in (*inputs, *TARGET_KEYS)]
    words = set(key.split("_")) - {"id", "ids", "input", "inputs"}
    alike = [name for name in empty if name in words or name.rpartition("_")[2] == key]
    return next(iter(alike or get_close_matches(key, empty, cutoff=0.85)), None)


def inputs_reach_the_model(probe: Probe) -> Iterator[Finding]:
    """Find an unused key that seems meant for an argument of the model."""
    for key in unused_inputs(probe):
        if argument := meant_argument(probe, key):
            evidence = f"The model never gets it, although its forward has an argument {argument}."
            fix = "Give the two one name."
            yield Finding("fault", f"the input {key}", evidence, fix, "unused_input")
