"""What a mean loss is divided by. Knowing that makes it exact over micro-batches and ranks."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.task import Batch, Scores, Task
from truestep.tasks.classification import Classification
from truestep.tasks.divisor import Divisor
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.regression import regression_on
from truestep.utils.tensors import at_least_float32, main_output


@dataclass(frozen=True)
class LossUsage:
    """How a user's loss works. `adapters/loss_usage.py` finds it out, and checkpoints keep it."""

    divisor: Divisor = field(default_factory=Divisor)
    metrics: str | None = None  # the built-in task whose metrics suit the model's outputs
    takes_main_output: bool = False  # and not all that the model returns
    aligns_targets: bool = False  # or (n,) would broadcast with (n, 1)
    takes_rows: bool = False  # a row of logits for each label, wherever the classes were
    divides_a_sum: bool = False  # as runs of reading version 1 did

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "LossUsage":
        return cls(**{**plain, "divisor": Divisor(**plain["divisor"])})


class ReducedLoss(Task):
    """A mean is multiplied by what it is over, which gives the sum that the loop needs."""

    def __init__(self, spec: DataSpec, usage: LossUsage) -> None:
        self._spec = spec
        self.use(LossUsage.from_plain(spec.loss_usage) if spec.loss_usage else usage)

    def use(self, usage: LossUsage) -> None:
        self.usage = usage
        self.divides_by_weight = usage.divisor.kind != "nothing"
        self.natural = self._natural_task()

    def reduced(self, outputs: Any, batch: Batch) -> Tensor:
        """The number that plain PyTorch would call backward on."""
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        value = self.reduced(outputs, batch)
        if self.usage.divides_a_sum or not self.divides_by_weight:
            return value
        weight = self.weight(batch)
        if self.usage.divisor.kind == "mask":  # the mean of nothing is NaN
            value = value.where(torch.as_tensor(weight != 0), 0)
        return at_least_float32(value) * weight

    def weight(self, batch: Batch) -> float | Tensor:
        return self.usage.divisor.of(batch)

    def _natural_task(self) -> Task | None:
        usage, spec = self.usage, self._spec
        ignored = usage.divisor.ignore_index
        if usage.metrics == "regression":
            return regression_on(spec)
        if usage.metrics == "language_model":
            return LanguageModel(ignore_index=ignored)
        if usage.metrics == "soft_labels":
            return Classification(soft_axis=1)
        if usage.metrics in ("classification", "classes_second"):
            is_second = usage.metrics == "classes_second"
            return Classification(ignore_index=ignored, classes_second=is_second)
        return None

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """The natural task's rows, unless the outputs are not what that takes them for."""
        if self.natural is not None:
            with suppress(UsageError):
                return self.natural._collect(main_output(outputs), batch)
        return {"misfit": torch.ones(1)}

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        return self.natural._score(rows, loss) if self.natural and self._suits(rows) else Scores()

    def _details(self, rows: dict[str, Tensor]) -> dict[str, Any]:
        return self.natural._details(rows) if self.natural and self._suits(rows) else {}

    def _suits(self, rows: dict[str, Tensor]) -> bool:
        if "misfit" in rows:
            return False
        if "labels" in rows:
            labels = rows["labels"][rows["labels"] != self.usage.divisor.ignore_index]
            classes = rows["logits"].shape[1] if "logits" in rows else torch.inf
            return classes != 1 and not ((labels < 0) | (labels >= classes)).any()
        return True
