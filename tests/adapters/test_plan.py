"""The plan is inferred without a trace, and a checkpoint gives back what must last."""

import copy
import dataclasses
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from support import assert_same_bits
from truestep.adapters.plan import Plan
from truestep.api import _nested
from truestep.config.schema import parse_config
from truestep.distributed.ranks import Ranks
from truestep.run import components
from truestep.tasks.divisor import Divisor
from truestep.utils import randomness


class TakesTheDict(nn.Module):
    """It needs its floats cast, and its dict whole. Each call changes it and draws numbers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)
        )
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        return self.layers(batch["features"])


@pytest.fixture
def objects():
    keys = {f"{group}._target_": "a.b" for group in ("data", "model", "task")}
    config = parse_config(_nested({}, keys | {"trainer.micro_batch_size": 8, "data.classes": 3}))
    rows = torch.randn(40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    items = [{"features": row, "label": number % 3} for number, row in enumerate(rows)]
    config.data.give({"train": items, "val": items[:8]})
    config.model.give(TakesTheDict())
    config.task.give(nn.CrossEntropyLoss(ignore_index=2))
    return components.build_objects(config, components.load_data(config), Ranks(), ExitStack())


def all_state(objects):
    batch = objects.data.splits["train"].fetch(torch.arange(4), 0)
    return {
        "weights": objects.model.state_dict(),
        "calls": objects.model.calls,
        "modes": [module.training for module in objects.model.modules()],
        "usage": objects.task.usage,
        "spec": dataclasses.asdict(objects.data.spec),
        "batch": (type(batch.inputs), batch.inputs),
        "generators": randomness.capture(),
    }


def test_inferring_and_checking_change_nothing(objects):
    before = copy.deepcopy(all_state(objects))
    plan, checks = components.plan_and_check(objects, None)
    assert (plan.casts, plan.inputs_as) == ({"inputs": "float32"}, "one")
    assert plan.loss_usage.divisor == Divisor("labels", ignore_index=2)
    assert not checks.warnings
    assert_same_bits(all_state(objects), before)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.collates_whole = True


def test_objects_follow_a_plan_that_a_checkpoint_kept(objects):
    plan = components.infer_plan(objects)
    torch.save(plan.to_checkpoint(objects.data.spec), "kept.pt")
    stored = Plan.from_checkpoint(torch.load("kept.pt", weights_only=True))
    assert components.infer_plan(objects, stored) == plan

    adapted = objects.following(stored)
    batch = adapted.data.splits["val"].fetch(torch.arange(8), 0)
    logits = adapted.task.forward(adapted.model.eval(), batch)
    expected = nn.functional.cross_entropy(logits, batch.targets, ignore_index=2, reduction="sum")
    torch.testing.assert_close(adapted.task.loss(logits, batch), expected)
