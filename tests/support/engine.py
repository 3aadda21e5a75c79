"""The real loop around plain PyTorch objects."""

from contextlib import ExitStack

import torch
from torch.utils.data import TensorDataset

from truestep.api import _nested
from truestep.config.schema import parse_config
from truestep.distributed.ranks import Ranks
from truestep.run import components
from truestep.utils.signals import StopRequest


def trainer_for(model, dataset, settings, *, task=None, collate=None, device="cpu"):
    """A trainer with plain SGD at a constant rate of 1, and no shuffling, unless `settings`
    differ."""
    dataset = TensorDataset(*dataset) if isinstance(dataset, tuple) else dataset
    keys = {"data._target_": "a.b", "model._target_": "a.b", "data.shuffle": False}
    keys |= {"optimizer": "sgd", "optimizer.lr": 1.0, "scheduler": "constant"}
    keys |= {"task._target_": "a.b"} if task else {}
    config = parse_config(_nested({}, keys | settings))
    config.data.give({"train": dataset, "val": dataset})
    config.data.give_collate(collate)
    if task:
        config.task.give(task)
    ranks, cleanup = Ranks(torch.device(device)), ExitStack()
    data = components.load_data(config)
    torch.manual_seed(0)
    task = config.task.build(data.spec, config.task.settings(data))
    probe = components.prepare(config, data, model, task, ranks, cleanup)
    data = probe.data
    replica = components.replicate(config, probe, ranks, cleanup)
    optimizer = config.optimizer.build(replica)
    return components.build_trainer(config, data, replica, task, optimizer, cleanup, StopRequest())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
