"""The content that a user's dataset holds in memory, which can be read without its items."""

import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from truestep.data.source import WHOLE_FILE_LIMIT, digest
from truestep.utils.tensors import bytes_of, is_dense, tensors_in

DEEPEST = 4  # datasets inside each other
MOST_ITEMS = 10**6  # of a list, beyond which it would take seconds
CHECKSUMS = 4  # of each item in a list, so that their number shows how much it holds


def contents_of(dataset: Any, depth: int = 0) -> dict[str, Any]:
    """Return, by name, the arrays and lists in a dataset that hold at least a value per item."""
    if isinstance(dataset, list | tuple):
        return {"items": dataset}
    found: dict[str, Any] = {}
    size = len(dataset)
    for name, value in _parts_of(dataset):
        if hasattr(value, "to_numpy") and hasattr(value, "iloc"):  # of pandas
            value = value.to_numpy()
        if isinstance(value, Tensor | np.ndarray):
            is_held = is_dense(value) if isinstance(value, Tensor) else type(value) is np.ndarray
            if is_held and math.prod(value.shape) >= size:
                found[name] = value
        elif isinstance(value, list | tuple | str):
            if len(value) == size or (len(value) > size and not isinstance(value, str)):
                found[name] = value
        elif _is_a_dataset(value) and depth < DEEPEST:
            found |= {f"{name}.{k}": v for k, v in contents_of(value, depth + 1).items()}
    return found


def _parts_of(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes, with short collections of arrays or datasets taken apart."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if "cache" in name.lower():
            continue
        if isinstance(value, Mapping):
            yield from ((f"{name}.{k}", v) for k, v in value.items() if isinstance(k, str))
        elif name in ("tensors", "datasets") and isinstance(value, list | tuple):
            for index, part in enumerate(value):
                parts = contents_of(part) if isinstance(part, list) else {"": part}
                yield from ((f"{name}.{index}{k}", v) for k, v in parts.items())
        else:
            yield name, value


def _is_a_dataset(value: Any) -> bool:
    is_indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    return is_indexed and hasattr(value, "__dict__") and not isinstance(value, type | Mapping)


def digest_of(content: Any) -> str:
    """Digest all of a content or, past the limits, evenly spaced rows of it."""
    stride = _stride_in(content)
    return digest(_bytes_in(content[::stride] if stride > 1 else content))


def _stride_in(content: Any) -> int:
    if isinstance(content, Tensor | np.ndarray):
        return math.ceil(content.nbytes / WHOLE_FILE_LIMIT)
    return math.ceil(len(content) / MOST_ITEMS)


def _bytes_in(value: Any, *, with_folders: bool = False) -> Iterator[Any]:
    """Yield a value's buffers. By default a path counts by its name, since files may move."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, Tensor) and is_dense(value) and value.dtype != torch.bfloat16:
        yield from _bytes_in(value.detach().resolve_conj().cpu().numpy())
    elif isinstance(value, str):
        yield (value if with_folders else re.sub(r"^\S*/", "", value)).encode(errors="replace")
    elif isinstance(value, int | float | np.generic | bytes):
        yield repr(value.item() if isinstance(value, np.generic) else value).encode()
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bytes_in(item, with_folders=with_folders)
    elif tensors := list(tensors_in(value)):
        yield from map(bytes_of, tensors)
    elif with_folders:  # an object of any other kind equals only itself
        yield str(id(value)).encode()


def columns_of(dataset: Any) -> list[tuple[str, np.ndarray]]:
    """Return arrays whose rows together stand for the items, or none if that isn't sure."""
    if isinstance(dataset, Subset):
        return [(name, rows[list(dataset.indices)]) for name, rows in columns_of(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        parts = [dict(columns_of(part)) for part in dataset.datasets]
        layouts = {repr([(n, a.shape[1:], a.dtype) for n, a in part.items()]) for part in parts}
        names = parts[0] if len(layouts) == 1 else ()
        return [(name, np.concatenate([part[name] for part in parts])) for name in names]
    contents = contents_of(dataset)
    if any(len(one) != len(dataset) or _stride_in(one) > 1 for one in contents.values()):
        return []
    return [(name, _as_rows(content)) for name, content in contents.items()]


def _as_rows(content: Any) -> np.ndarray:
    """Return an array's numbers as they are, and else a checksum of each item's parts."""
    if isinstance(content, Tensor) and content.dtype != torch.bfloat16:
        return content.detach().resolve_conj().cpu().numpy()
    if isinstance(content, np.ndarray) and content.dtype.kind in "biuf":
        return content
    rows = np.empty((len(content), CHECKSUMS), np.uint32)
    for row, item in zip(rows, content, strict=True):
        whole = b"".join(_bytes_in(item, with_folders=True))
        row[:] = [zlib.crc32(whole[part::CHECKSUMS]) for part in range(CHECKSUMS)]
    return rows
