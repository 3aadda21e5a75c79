"""What a data source is asked for, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.data.own_state import OwnState
from truestep.data.samplers import BatchSource, Examples, Sampler
from truestep.storage.migrate import ReadingRules, reading_rules
from truestep.task import IGNORE_INDEX
from truestep.utils.keys import is_validation
from truestep.utils.tensors import tensors_in

SPLITS = ("train", "val", "test")


@dataclass
class DataSpec:
    """What a model and a task need to know of the data, and how raw input becomes model input.

    It is plain values, stored in checkpoints, so that a model can be used without its data.
    """

    kind: str  # table, array, image, text or custom
    task: str  # classification, multilabel, regression, language_model or custom
    input_shape: list[int] | None
    outputs: int | None  # classes, predicted numbers or the vocabulary's size
    labels: list[str] | None = None  # the name of each class
    # Regression: the model predicts (target - mean) / std. Several named targets have lists.
    target_mean: float | list[float] = 0.0
    target_std: float | list[float] = 1.0
    encoding: dict[str, Any] = field(default_factory=dict)  # the reader's own settings
    inputs: list[dict[str, Any]] = field(default_factory=list)  # the tensors that the model takes
    may_ignore_targets: bool = True  # if not, a batch's weight needs no look at its labels
    has_lazy_order: bool = False  # so many examples that no array holds their order
    batch_size: int | None = None  # of a user's DataLoader, in place of trainer.batch_size
    # The batch sizes from before forks, each with the step until which it applied.
    earlier_batch_sizes: list[list[int]] = field(default_factory=list)
    rules: ReadingRules = field(default_factory=ReadingRules)  # those with which the run began

    def sizes(self) -> dict[str, Any]:
        """Return the arguments of a user's constructor that are filled from the data."""
        sizes: dict[str, Any] = {"out_features": self.outputs}
        if self.input_shape is not None:
            sizes["input_shape"] = tuple(self.input_shape)
            sizes["in_features"] = math.prod(self.input_shape)
        if self.task == "language_model":
            sizes["vocab_size"] = self.outputs
        return sizes

    def to_checkpoint(self) -> dict[str, Any]:
        preprocessing = asdict(self)
        preprocessing["reading_version"] = preprocessing.pop("rules")["version"]
        return {"label_map": preprocessing.pop("labels"), "preprocessing": preprocessing}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "DataSpec":
        stored = checkpoint["preprocessing"]  # which also holds the run's Plan
        own = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        rules = reading_rules(stored["reading_version"])
        return cls(**own, labels=checkpoint["label_map"], rules=rules)


def describe_inputs(examples: Examples) -> list[dict[str, Any]]:
    """Describe each input tensor well enough to make up a batch, as exporting must."""
    inputs = examples.fetch(torch.arange(min(2, len(examples))), 0).inputs
    entries = []
    for keyword, value in inputs.items() if isinstance(inputs, dict) else [(None, inputs)]:
        for tensor in tensors_in(value):
            dtype = str(tensor.dtype).removeprefix("torch.")
            entry = {"keyword": keyword, "shape": list(tensor.shape[1:]), "dtype": dtype}
            is_integer = not (tensor.is_floating_point() or tensor.is_complex())
            if is_integer and tensor.numel() and tensor.layout == torch.strided:
                entry |= {"min": int(tensor.min()), "max": int(tensor.max())}
            entries.append(entry)
    return entries


@dataclass(frozen=True)
class DataRequest:
    """What the rest of the run asks of a data source."""

    task: str = "auto"
    ignore_index: int = IGNORE_INDEX
    stored: DataSpec | None = None  # of the run that is resumed or evaluated
    first_rules: ReadingRules = field(default_factory=ReadingRules)  # for a run that begins
    batch_size: int | None = None  # of training; only a user's own data is told

    @property
    def rules(self) -> ReadingRules:
        """Return the rules for reading: those of the stored run, if there is one."""
        return self.stored.rules if self.stored else self.first_rules


class Caution(NamedTuple):
    """Something about the data that may be a mistake. The doctor and a run's start show it."""

    place: str
    evidence: str
    fix: str
    name: str | None = None  # in `allow=`, if the evidence is strong enough to refuse a run


@dataclass
class Data:
    """A run's splits, with all that its source knows about them."""

    splits: dict[str, Examples]  # train, and any of val, test and val_NAME
    spec: DataSpec
    fingerprint: dict[str, str]  # per source, a digest of its content
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # where a split was cut from a source
    train_targets: Callable[[], np.ndarray] | None = None  # for class weights
    targets_are_in_memory: bool = True  # else `train_targets` reads the whole split
    # From a split and an example's number to its place, in the user's words.
    locate: Callable[[str, int], str] = lambda split, i: f"example {i} of the {split} split"
    feature_names: list[str] | None = None
    column_notes: list[tuple[str, str]] = field(default_factory=list)  # how each column was read
    notes: list[str] = field(default_factory=list)  # guesses that the start of a run shows
    cautions: list[Caution] = field(default_factory=list)
    # For each example of a table, a hash of its cells, which says more than its encoded inputs.
    row_keys: dict[str, np.ndarray] = field(default_factory=dict)
    val_is_pooled: bool = False  # `val` is all the val_NAME splits together
    order: Callable[[int], Sampler] | None = None  # from the run's seed; None: each once an epoch
    train_batches: BatchSource | None = None  # of a user's DataLoader, in place of an order
    own_state: OwnState = field(default_factory=OwnState)

    def note_copies(self, groups: np.ndarray) -> None:
        """Record that copies were kept together, which makes these splits unlike earlier ones."""
        count = len(groups) - len(np.unique(groups))
        self.notes.append(
            f"copies of other examples: {count:,}; each stays in its original's split"
        )
        self.fingerprint["its copies"] = "kept together"

    def validation_sets(self) -> list[str]:
        """Name the validation splits, with `val` first."""
        return sorted(filter(is_validation, self.splits), key=lambda name: name != "val")
