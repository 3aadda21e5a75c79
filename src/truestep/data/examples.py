"""Examples that are held in arrays, and wrappers around any examples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.samplers import Examples
from truestep.task import Batch
from truestep.utils.devices import ask
from truestep.utils.environment import local_world_size, usable_cores
from truestep.utils.tensors import map_tensors, to_device

SHARE_OF_GPU = 0.125  # the most that data may take of a GPU's memory
MOST_USUAL_WORKERS = 4


@dataclass
class OnDemand:
    """Stands in for an array of images, and decodes only the rows that are indexed."""

    files: np.ndarray  # of paths, as bytes
    shape: tuple[int, ...]
    decode: Callable[[np.ndarray], np.ndarray]  # from some of the files to their pixels
    dtype = np.dtype(np.uint8)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.decode(self.files[rows])


@dataclass
class ArrayExamples(Examples):
    """Examples in two arrays, batched by indexing."""

    inputs: Tensor | np.ndarray | OnDemand  # a NumPy array here is memory-mapped
    targets: Tensor
    rows: Tensor | None = None  # this split's rows of the two, so that splits needn't copy them
    transform: Callable[[Tensor, Tensor, int], Tensor] | None = None  # takes inputs, ids, seed
    keyword: str | None = None  # under which the model takes the inputs

    @property
    def in_memory(self) -> bool:
        return isinstance(self.inputs, Tensor)

    def __len__(self) -> int:
        return len(self.targets if self.rows is None else self.rows)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        rows = ids if self.rows is None else self.rows.index_select(0, ids)
        if not self.targets.is_cpu:
            rows = to_device(rows, self.targets.device)
        if isinstance(self.inputs, Tensor):
            inputs = self.inputs.index_select(0, rows)
        else:
            inputs = as_model_input(self.inputs[rows.numpy()])
        if self.transform is not None:
            inputs = self.transform(inputs, ids, seed)
        arguments = {self.keyword: inputs} if self.keyword else inputs
        return Batch(arguments, self.targets.index_select(0, rows), ids)

    def near(self, device: torch.device) -> "ArrayExamples":
        # A device that works in the main memory reports none of its own.
        room = SHARE_OF_GPU * getattr(ask(device, "get_device_properties"), "total_memory", 0)
        if not isinstance(self.inputs, Tensor) or not room or self.inputs.nbytes > room:
            return self
        rows = slice(None) if self.rows is None else self.rows
        inputs, targets = to_device((self.inputs[rows], self.targets[rows]), device)
        return replace(self, inputs=inputs, targets=targets, rows=None)


def as_model_input(array: np.ndarray) -> Tensor:
    """Cast floats to float32 and integers to int64. Bytes stay, since they may be pixels."""
    dtype: type = np.int64 if array.dtype.kind in "iu" else np.float32
    if array.dtype == np.uint8:
        dtype = np.uint8
    return torch.from_numpy(np.require(array, dtype, ["C", "A", "W", "E"]))


@dataclass
class FixedExamples(Examples):
    """Some of a split's examples, the same in every epoch."""

    source: Examples
    ids: Tensor
    in_memory: bool = True

    def __len__(self) -> int:
        return len(self.ids)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        return replace(self.source.fetch(self.ids[ids], 0), ids=ids)


@dataclass
class AdaptedExamples(Examples):
    """Examples whose floats are cast, or whose inputs are regrouped, as the run's plan says."""

    source: Examples
    adapt: Callable[[Batch], Batch]

    @property
    def in_memory(self) -> bool:
        return self.source.in_memory

    def __len__(self) -> int:
        return len(self.source)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        return self.adapt(self.source.fetch(ids, seed))

    def near(self, device: torch.device) -> "AdaptedExamples":
        return replace(self, source=self.source.near(device))

    def set_epoch(self, seed: int, epoch: int) -> bool:
        return self.source.set_epoch(seed, epoch)

    def batch_ends(self, size: int) -> list[int] | None:
        return self.source.batch_ends(size)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t)


def unwrapped(examples: Examples) -> Examples:
    """Return the examples as their source gives them, without the plan's changes."""
    return examples.source if isinstance(examples, AdaptedExamples) else examples


def is_made_on_demand(examples: Examples) -> bool:
    return isinstance(getattr(unwrapped(examples), "inputs", None), OnDemand)


def usual_workers(examples: Examples) -> int:
    """Return how many loader workers to use where data.num_workers is 0."""
    cores = max(1, usable_cores() // local_world_size())
    return min(MOST_USUAL_WORKERS, cores) if is_made_on_demand(examples) else 0
