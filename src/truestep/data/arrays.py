"""From pairs of arrays to checked, split data. The spiral, npz, idx and images all end here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.data import copies
from truestep.data.examples import ArrayExamples, OnDemand, as_model_input
from truestep.data.pixels import PixelTransform, as_planes, augmentation_for, pixel_statistics
from truestep.data.source import WHOLE_FILE_LIMIT, DataConfig
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.splits import stratification_target
from truestep.errors import UsageError, listed
from truestep.utils.console import log

FLOAT32_MAX = float(np.finfo(np.float32).max)
SCAN_BLOCK = 2**24  # values looked at together, so that a mapped file is never whole in memory


@dataclass
class Pair:
    """Inputs and their targets, with the names under which the user knows them."""

    x: np.ndarray
    y: np.ndarray
    x_name: str = "x"
    y_name: str = "y"
    place_of_row: Callable[[int], str] | None = None


def assemble(
    config: DataConfig,
    pairs: dict[str, Pair],
    fingerprint: dict[str, str],
    request: DataRequest,
    labels: list[str] | None = None,
    classes: int | None = None,
) -> Data:
    """Check, encode and split arrays. Held-out splits that `pairs` lacks are cut from `train`."""
    source = pairs["train"]
    ignore_index = request.ignore_index
    for pair in pairs.values():
        check_pair(pair, source.x.shape[1:])
    spec = _infer_spec(source, request, labels, classes)
    targets = {name: encode_targets(pair, spec, ignore_index) for name, pair in pairs.items()}
    strata = targets["train"].numpy()
    if spec.task == "multilabel":
        strata = stratification_target(strata, spec.task)
    plan, given = config.split_plan, pairs.keys() - {"train"}
    is_cut = bool(plan.folds or plan.fractions(given))
    may_group = is_cut and request.rules.keeps_copies_together
    groups = _groups_of_copies(source.x, strata) if may_group else None
    rows = plan.cut(len(source.x), given=given, targets=strata, groups=groups)
    if spec.kind == "image":
        spec.encoding |= pixel_statistics(source.x, rows["train"])
    augmentation = augmentation_for(config, source.x.shape[1:])

    inputs = {name: as_stored_inputs(pair.x) for name, pair in pairs.items()}
    data = Data({}, spec, fingerprint, rows)
    if groups is not None:
        data.note_copies(groups)
    if is_cut and spec.kind == "array":
        fix = "Save the later part of the series as x_val and y_val."
        data.cautions += copies.caution_about_windows(source.x.__getitem__, len(source.x), fix)
    for name in [split for split in SPLITS if split in rows or split in pairs]:
        origin = "train" if name in rows else name
        own_rows = torch.from_numpy(rows[name]) if name in rows and len(rows) > 1 else None
        examples = data.splits[name] = ArrayExamples(inputs[origin], targets[origin], own_rows)
        own_augmentation = augmentation if name == "train" else None
        if own_augmentation or source.x.dtype == np.uint8:
            examples.transform = PixelTransform(spec.encoding, own_augmentation, len(examples))
    data.train_targets = lambda: targets["train"].numpy()[rows["train"]]
    spec.may_ignore_targets = any(bool((t == ignore_index).any()) for t in targets.values())

    def locate(split: str, i: int) -> str:
        pair, row = (source, int(rows[split][i])) if split in rows else (pairs[split], i)
        return pair.place_of_row(row) if pair.place_of_row else f"{pair.x_name}, row {row}"

    data.locate = locate
    return data


def _groups_of_copies(x: Any, targets: np.ndarray) -> np.ndarray | None:
    if isinstance(x, OnDemand):
        return copies.groups_of_equal_files(x.files)
    if x.nbytes > WHOLE_FILE_LIMIT:
        return None
    return copies.groups_of_copies(lambda: [("x", x)], targets)


def as_stored_inputs(inputs: np.ndarray | OnDemand) -> torch.Tensor | np.ndarray | OnDemand:
    """Return inputs as they are kept for training: as a tensor, unless they stay on the disk."""
    return inputs if isinstance(inputs, np.memmap | OnDemand) else as_model_input(inputs)


def check_pair(pair: Pair, example_shape: tuple[int, ...]) -> None:
    check_inputs(pair.x, pair.x_name, example_shape)
    if pair.y.ndim == 0 or len(pair.x) != len(pair.y):
        raise UsageError(
            f"{pair.x_name} has {len(pair.x)} rows, but {pair.y_name} has shape {pair.y.shape}."
        )
    _check_finite(pair.y, pair.y_name)


def check_inputs(x: np.ndarray, name: str, example_shape: tuple[int, ...]) -> None:
    if x.dtype.kind not in "fiub":
        raise UsageError(f"{name} must hold numbers, not {x.dtype}. For text columns use data=csv.")
    if len(x.shape) < 2 or 0 in x.shape:
        raise UsageError(f"{name} has shape {x.shape}; it must be examples x features, not empty.")
    if x.shape[1:] != example_shape:
        raise UsageError(
            f"An example of {name} has shape {x.shape[1:]}, but a training one has {example_shape}."
        )
    _check_finite(x, name)


def _check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind != "f":
        return
    step = max(1, SCAN_BLOCK * len(array) // max(1, array.size))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if not (float(block.min()) >= -FLOAT32_MAX and float(block.max()) <= FLOAT32_MAX):
            index = np.argwhere(~(np.abs(block.astype(np.float64)) <= FLOAT32_MAX))[0]
            column = f", column {', '.join(map(str, index[1:]))}" if len(index) > 1 else ""
            raise UsageError(
                f"{name}, row {start + index[0]}{column} (counting from 0) is "
                f"{block[tuple(index)]}, which is not finite in float32. Fix or remove that row."
            )


def _infer_spec(
    pair: Pair, request: DataRequest, labels: list[str] | None, classes: int | None
) -> DataSpec:
    x, y = pair.x, pair.y
    is_image = x.dtype == np.uint8 and len(x.shape) in (3, 4)
    shape = as_planes(torch.empty(0, *x.shape[1:])).shape[1:] if is_image else x.shape[1:]
    natural = "regression" if y.dtype.kind == "f" else "classification"
    task = request.task if request.task in ("classification", "regression") else natural
    spec = DataSpec("image" if is_image else "array", task, list(shape), None)
    spec.encoding = {"shape": list(x.shape[1:])}
    if request.task == "multilabel":
        name_labels(spec, int(np.prod(y.shape[1:])))
        return spec
    if task == "regression":
        spec.outputs = int(np.prod(y.shape[1:]))
        return spec
    if y.dtype.kind == "f" and (axis := soft_label_axis(torch.tensor(y[:256]))) is not None:
        spec.encoding["soft_axis"], classes = axis, y.shape[axis]
    if y.dtype.kind in "US":
        labels = sorted(set(y.astype(str).ravel().tolist()))
        spec.encoding["named_targets"] = True
    count = classes or (0 if labels else _count_classes(pair, request.ignore_index))
    spec.labels = labels or [str(number) for number in range(count)]
    spec.outputs = len(spec.labels)
    if spec.outputs < 2:
        raise UsageError(f"{pair.y_name} has one class only, so nothing can be learnt.")
    return spec


def name_labels(spec: DataSpec, count: int) -> None:
    """Make the spec that of a multilabel task, whose labels are named by their numbers."""
    spec.task, spec.outputs, spec.labels = "multilabel", count, list(map(str, range(count)))


def check_multilabel_targets(targets: np.ndarray, name: str) -> None:
    """Raise unless all multilabel targets lie in 0 to 1. Values between are soft labels."""
    is_number = targets.dtype.kind in "fiub"
    if not is_number or (targets < 0).any() or (targets > 1).any():
        found = f"values from {targets.min()} to {targets.max()}" if is_number else "text"
        raise UsageError(
            f"task=multilabel needs a 0 or a 1 for each label, but {name} has {found}."
        )


def soft_label_axis(targets: torch.Tensor) -> int | None:
    """Return the axis along which float targets hold probabilities, or None for class numbers."""
    for axis in (1, -1) if targets.ndim > 1 else ():
        if targets.shape[axis] > 1 and (targets.sum(axis) - 1).abs().max() < 1e-2:
            return axis
    if targets.equal(targets.round()):
        return None
    if targets.ndim == 1 or targets.shape[1] == 1:
        example = targets[targets != targets.round()][0]
        raise UsageError(f"The label {example:g} is no class. For amounts, use task=regression.")
    return 1  # as PyTorch takes them


def _count_classes(pair: Pair, ignore_index: int) -> int:
    """Return the largest label plus one, or raise if that label looks like a mistake."""
    is_class = (pair.y != ignore_index) & (pair.y >= 0)
    present, counts = np.unique(pair.y[is_class], return_counts=True)
    if len(present) < 2:
        return 2 if present.any() else 0
    count, runner_up = int(present[-1]) + 1, int(present[-2])
    stray = count - runner_up > 2 and counts[-1] * 10 <= np.median(counts)
    if stray or count > 2 * len(present) + 1:
        row = np.argwhere(pair.y == present[-1])[0][0]
        raise UsageError(
            f"{pair.y_name}, row {row} (counting from 0) has the label {count - 1}, but only "
            f"{len(present)} labels occur ({listed(present.astype(int).tolist())}). Labels must "
            f"count from 0. Fix it, set data.classes={count} if it is right, or use "
            "task=regression if these are amounts."
        )
    if absent := sorted(set(range(count)) - set(present.tolist())):
        log.warning(f"{pair.y_name} has no example of the labels {listed(absent)}.")
    return count


def encode_targets(pair: Pair, spec: DataSpec, ignore_index: int) -> torch.Tensor:
    """Return the targets as class numbers or floats, or raise if one doesn't fit the spec."""
    y = np.asarray(pair.y)
    if spec.task == "multilabel":
        check_multilabel_targets(y, pair.y_name)
    if spec.task != "classification" or "soft_axis" in spec.encoding or spec.labels is None:
        if y.dtype.kind not in "fiub":
            raise UsageError(f"Regression needs numbers, but {pair.y_name} holds {y.dtype}.")
        return torch.from_numpy(y.astype(np.float32).reshape(-1, *(y.shape[1:] or [1])))
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.dtype.kind in "US":
        number_of = {label: number for number, label in enumerate(spec.labels)}
        numbers = np.vectorize(lambda label: number_of.get(label, -1), "l")(y.astype(str))
        wrong = numbers < 0
    else:
        numbers = y.astype(np.int64)
        outside = (numbers < 0) | (numbers >= len(spec.labels))
        wrong = (numbers != y) | (outside & (numbers != ignore_index))
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0])
        raise UsageError(
            f"{pair.y_name}, row {index[0]} (counting from 0) has the label {y[index]}, which is "
            f"out of range: the classes are {listed(spec.labels)}. Fix it, or leave it out with "
            "task.ignore_index."
        )
    return torch.from_numpy(numbers)
