"""A trained model, with all that is needed to use it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from truestep.data.protocol import Examples
from truestep.data.spec import DataSpec
from truestep.task import Batch, Task
from truestep.tasks.model_loss import ModelLoss


@dataclass
class TrainedModel:
    model: nn.Module  # in evaluation mode, with the EMA's weights if the run had one
    task: Task
    spec: DataSpec
    device: torch.device
    batch_size: int
    step: int  # of its checkpoint
    total_steps: int

    def run(self, batch: Batch) -> Any:
        if isinstance(self.task, ModelLoss):  # which would give the model the stand-in targets
            batch = replace(batch, targets=None)
        with torch.no_grad():  # as in validation
            return self.task.forward(self.model, self.in_time(batch.to(self.device)))

    def in_time(self, batch: Batch) -> Batch:
        """With the step and the progress at which the checkpoint was validated."""
        return replace(batch, step=self.step, progress=self.step / self.total_steps)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        for ids in torch.arange(len(examples)).split(self.batch_size):
            yield examples.fetch(ids, 0)
