"""The real loop around plain PyTorch objects."""

from contextlib import ExitStack

import torch
from torch.utils.data import TensorDataset

from truestep.app.building.assembly import assemble_trainer
from truestep.app.building.build import Given, load_data
from truestep.app.building.setup import set_up
from truestep.app.config.checking import parse_config
from truestep.app.notebook import _nested
from truestep.engine.ranks import Ranks
from truestep.signals import StopRequest


def trainer_for(model, dataset, settings, *, task=None, collate=None, device="cpu"):
    """A trainer with plain SGD at a constant rate of 1, and no shuffling, unless `settings`
    differ."""
    dataset = TensorDataset(*dataset) if isinstance(dataset, tuple) else dataset
    keys = {"data._target_": "a.b", "model._target_": "a.b", "data.shuffle": False}
    keys |= {"optimizer": "sgd", "optimizer.lr": 1.0, "scheduler": "constant"}
    keys |= {"task._target_": "a.b"} if task else {}
    config = parse_config(_nested({}, keys | settings))
    given = Given(model, {"train": dataset, "val": dataset}, collate, task)
    setup = set_up(config, Ranks(torch.device(device)), given, load_data(config, given))
    return assemble_trainer(setup, ExitStack(), StopRequest())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
