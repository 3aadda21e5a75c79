"""What every reader returns."""

import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from truestep.contracts import Batch, Examples
from truestep.errors import UsageError
from truestep.tensors import tensors_in

SPLITS = ("train", "val", "test")
WHOLE_FILE_LIMIT = 2**30  # larger files are fingerprinted by their size and by samples


@dataclass
class Spec:
    """What a model and a task need to know of the data, and how raw input becomes model input.

    It is plain values, stored in checkpoints, so that a model can be used without its data.
    """

    kind: str  # table, array, image, text or custom
    task: str  # classification, regression, language_model or custom
    input_shape: list[int] | None
    outputs: int | None  # classes, predicted numbers or the vocabulary's size
    labels: list[str] | None = None  # the name of each class
    target_mean: float = 0.0  # regression: the model predicts (target - mean) / std
    target_std: float = 1.0
    encoding: dict[str, Any] = field(default_factory=dict)  # the reader's own settings
    inputs: list[dict[str, Any]] = field(default_factory=list)  # the tensors that the model takes

    def describe_inputs(self, batch: Batch) -> None:
        """Enough to make up a batch without the data, as exporting must."""
        named = batch.inputs.items() if isinstance(batch.inputs, dict) else [(None, batch.inputs)]
        self.inputs = [
            {
                "keyword": keyword,
                "shape": list(t.shape[1:]),
                "dtype": str(t.dtype).removeprefix("torch."),
            }
            | ({} if t.is_floating_point() else {"min": int(t.min()), "max": int(t.max())})
            for keyword, value in named
            for t in tensors_in(value)
        ]

    def to_checkpoint(self) -> dict[str, Any]:
        preprocessing = asdict(self)
        return {"label_map": preprocessing.pop("labels"), "preprocessing": preprocessing}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "Spec":
        return cls(labels=checkpoint["label_map"], **checkpoint["preprocessing"])


@dataclass(frozen=True)
class Wishes:
    """What the rest of the config asks of a reader."""

    task: str = "auto"
    ignore_index: int = -100


def _by_number(split: str, example: int) -> str:
    return f"example {example} of the {split} split"


@dataclass
class Data:
    splits: dict[str, Examples]  # train, and any of val and test
    spec: Spec
    fingerprint: dict[str, str]  # per source, a digest of its content
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # where a split was cut from a source
    train_targets: Callable[[], np.ndarray] | None = None  # for class weights
    may_ignore_targets: bool = False
    locate: Callable[[str, int], str] = _by_number  # an example's place, in the user's words
    feature_names: list[str] | None = None
    column_notes: list[tuple[str, str]] = field(default_factory=list)  # how each column was read


def existing_path(path: str, key: str = "data.path") -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise UsageError(f"{key}: {found} does not exist.")
    if not os.access(found, os.R_OK):
        raise UsageError(f"{key}: {found} can't be read: permission denied.")
    return found


def existing_file(path: str, key: str = "data.path") -> Path:
    if not (found := existing_path(path, key)).is_file():
        raise UsageError(f"{key}: {found} is not a file.")
    return found


def digest(chunks: Iterable[Any]) -> str:
    checksum = size = 0
    for chunk in chunks:
        checksum, size = zlib.crc32(chunk, checksum), size + memoryview(chunk).nbytes
    return f"{size}-{checksum:08x}"


def digest_file(path: Path) -> str:
    size, block = path.stat().st_size, 2**20
    stride = block if size <= WHOLE_FILE_LIMIT else size // 256
    starts = sorted({*range(0, size, stride), max(0, size - block)})
    with path.open("rb") as file:
        return f"{size}:" + digest(os.pread(file.fileno(), block, start) for start in starts)


def refuse_if_too_large(needed_bytes: float, what: str, mend: str) -> None:
    """Data that is held in memory may take half of it."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2
    if needed_bytes > limit:
        raise UsageError(
            f"{what} would take about {needed_bytes / 2**30:.1f} GiB; the limit is half of this "
            f"machine's memory, {limit / 2**30:.1f} GiB. {mend}"
        )
