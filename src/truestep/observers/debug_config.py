"""What every option of `debug` does, and the one that overfits a batch."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from truestep.data.examples import FixedExamples
from truestep.data.samplers import IndexBatchSampler
from truestep.data.spec import Data
from truestep.engine.loop import Trainer
from truestep.observer import Observer
from truestep.utils.options import OnResume, Option, Refused

WriteDetails = Callable[[str, dict[str, Any]], None]  # keeps numbers for the report, by a name


class DebugConfig(Option):
    """By itself, no instrument."""

    unmarked_keys: ClassVar[OnResume] = OnResume.FREE

    def restrict(self, data: Data, batch_size: int, seed: int) -> Data:
        return data

    def build(
        self, trainer: Trainer, folder: Path, write_details: WriteDetails, cleanup: ExitStack
    ) -> list[Observer]:
        return []


class OverfitConfig(DebugConfig):
    name: Refused[str]

    def restrict(self, data: Data, batch_size: int, seed: int) -> Data:
        train = data.splits["train"]
        ids = next(iter(IndexBatchSampler(len(train), batch_size, seed, shuffle=True))).ids
        batch = FixedExamples(train, ids)
        return replace(
            data,
            splits={"train": batch, "val": batch},
            order=None,
            val_is_pooled=False,
            locate=lambda _split, example: data.locate("train", int(ids[example])),
        )
