"""Noticing that a user's Dataset has changed, from a few examples: all could take hours."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.protocol import Examples
from truestep.data.source import digest
from truestep.storage.migrate import ReadingRules
from truestep.task import Batch
from truestep.utils.tensors import tensors_in

SAMPLE_SIZE = 16


def sample_of(examples: Examples) -> Batch:
    return examples.fetch(evenly_spaced(len(examples), SAMPLE_SIZE), 0)


def evenly_spaced(size: int, count: int) -> Tensor:
    """In float32, which may round up past the end, as saved fingerprints were taken."""
    return torch.linspace(0, size - 1, count).long().clamp(max=size - 1).unique()


def fingerprint(splits: dict[str, Examples], rules: ReadingRules) -> dict[str, str]:
    sizes = [len(examples) for examples in splits.values()]
    if not rules.fingerprints_every_split:
        batch = sample_of(splits["train"])
        tensors = (v for v in _leaves((batch.inputs, batch.targets)) if isinstance(v, Tensor))
        return {"the dataset": f"{sizes} {digest(map(bytes_of, tensors))}"}
    contents = [repeatable_digest(examples) or "random" for examples in splits.values()]
    return {"the dataset": f"{sizes} {' '.join(contents)}"}


def repeatable_digest(examples: Examples) -> str | None:
    """None if the same examples come out differently a second time."""
    first, second = (digest(_content(sample_of(examples))) for _ in range(2))
    return first if first == second else None


def _content(batch: Batch) -> Iterator[Any]:
    # Beside tensors, text is often the name of a file, which may move.
    has_tensors = next(tensors_in(batch.inputs), None) is not None
    for leaf in _leaves((batch.inputs, batch.targets)):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            yield leaf.tobytes()
        elif isinstance(leaf, int | float) or (isinstance(leaf, str) and not has_tensors):
            yield repr(leaf).encode()
        else:
            yield from map(bytes_of, tensors_in(leaf))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def bytes_of(tensor: Tensor) -> np.ndarray:
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    dense = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy()
