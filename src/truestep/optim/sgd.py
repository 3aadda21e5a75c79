"""Stochastic gradient descent with momentum."""

import torch
from torch.optim import Optimizer

from truestep.engine.replica import Replica
from truestep.errors import UsageError
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.options import Applied, Fraction, NonNegative


class SGDConfig(OptimizerConfig):
    lr: Applied[NonNegative] = 0.1
    momentum: Applied[Fraction] = 0.9
    nesterov: bool = False

    def check(self, group: str) -> None:
        if self.nesterov and not self.momentum:
            raise UsageError("optimizer.nesterov=true needs an optimizer.momentum above 0.")

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return torch.optim.SGD
