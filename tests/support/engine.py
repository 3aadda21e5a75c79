"""The real loop around plain PyTorch objects."""

from contextlib import ExitStack

import torch
from torch.utils.data import TensorDataset

from truestep.api import _nested
from truestep.config.schema import parse_config
from truestep.distributed.ranks import Ranks
from truestep.run import components
from truestep.run.assembly import build_trainer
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
    config.model.give(model)
    if task:
        config.task.give(task)
    ranks, cleanup = Ranks(torch.device(device)), ExitStack()
    objects = components.build_objects(config, components.load_data(config), ranks, cleanup)
    return build_trainer(objects.following(components.infer_plan(objects)), cleanup, StopRequest())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
