"""Models with layers that count as large, and a function that watches what ranks send and hold."""

import json
import pickle
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from truestep.commands.cli import main
from truestep.engine.checkpoint import TrainingState
from truestep.utils.tensors import tensors_in

WIDTH = 768
PICKLED = []


class Flat(nn.Module):
    """It has no blocks. One layer feeds an in-place activation, and one is used from outside."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.first, self.last = nn.Linear(in_features, WIDTH), nn.Linear(WIDTH, out_features)
        self.apart, self.borrowed = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH), persistent=False)

    def forward(self, x):
        if self.training and dist.is_initialized() and torch.is_grad_enabled():
            whole = [n for n, p in self.named_parameters() if type(p) is nn.Parameter]
            Path(f"whole{dist.get_rank()}.json").write_text(json.dumps(whole))
        x = self.apart(self.first(x)[:, None] + self.shift).relu_()[:, 0]
        return self.last(self.borrowed(x).tanh() @ self.borrowed.weight)


def _recording_sizes(send, position):
    def recording(*args, **kwargs):
        PICKLED.append(len(pickle.dumps(args[position])))
        return send(*args, **kwargs)

    return recording


def train_and_watch(commands):
    """Return the exit statuses, the largest pickle sent and the largest state held, in bytes."""

    dist.broadcast_object_list = _recording_sizes(dist.broadcast_object_list, 0)
    dist.all_gather_object = _recording_sizes(dist.all_gather_object, 1)
    state_dict, held = TrainingState.state_dict, []

    def recording_state(state):
        saved = state_dict(state)
        if state._ranks.world_size > 1:  # a rehearsal has one rank
            held.append(sum(tensor.nbytes for tensor in tensors_in(saved) if not tensor.is_meta))
        return saved

    TrainingState.state_dict = recording_state
    statuses = [main(["train", *command], exiting=False) for command in commands]
    return {"statuses": statuses, "pickled": max(PICKLED), "held": max(held)}
