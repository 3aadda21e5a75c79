"""The Trainer by itself, without a config."""

import copy

import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from truestep.data.examples import ArrayExamples
from truestep.data.loader import Loader
from truestep.data.samplers import IndexBatchSampler
from truestep.distributed.replica import Replica
from truestep.engine.checkpoint import Checkpointer
from truestep.engine.loop import Trainer
from truestep.engine.schedule import StepSchedule
from truestep.tasks.regression import Regression


def test_a_trainer_is_complete_when_it_is_constructed():
    model, x, y = nn.Linear(3, 1), torch.randn(8, 3), torch.randn(8, 1)
    reference = copy.deepcopy(model)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = Loader(ArrayExamples(x, y), IndexBatchSampler(size=8, batch_size=4))
    schedule = StepSchedule(optimizer, [StepLR(optimizer, 3)])
    trainer = Trainer(Replica(model), Regression(), optimizer, schedule, loader, total_steps=6)
    trainer.run(Checkpointer())

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    scheduler = StepLR(optimizer, 3)
    for inputs, targets in 3 * list(zip(x.split(4), y.split(4), strict=True)):
        optimizer.zero_grad()
        nn.functional.mse_loss(reference(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
