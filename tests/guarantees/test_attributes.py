"""Any value that training leaves in an object comes back from a checkpoint's plain data."""

import dataclasses
import enum
import io
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from truestep.state.attributes import Attributes

Pair = namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "WARM COLD", module=__name__)


@dataclasses.dataclass
class Meter:
    total: object = 0


def attributes_of(model):
    return Attributes({"model": model}, torch.device("cpu"))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def carried_over(make, change):
    """Change one model, and load its state into another. Return both, and the state."""
    models = make(), make()
    saving, loading = map(attributes_of, models)
    change(models[0])
    state = through_a_file(saving.state_dict()[0])
    assert loading.load_state_dict(state) == []
    return *models, state


def drawn_value(draw, depth=0):
    def some():
        return [drawn_value(draw, depth + 1) for _ in range(draw.randrange(4))]

    def named():
        return {f"key{index}": value for index, value in enumerate(some())}

    leaves = [
        lambda: draw.choice([None, True, 2**70, -0.0, float("inf"), 1j, "é", b"\0"]),
        lambda: draw.choice(
            [Mode.COLD, torch.float16, torch.relu, Meter, np.float32(draw.random())]
        ),
        lambda: torch.arange(draw.randrange(5), dtype=draw.choice([torch.int8, torch.bfloat16])),
        lambda: np.arange(6, dtype=draw.choice(["f2", "u8", "c8"])).reshape(2, 3).T,
        lambda: Counter(draw.choices("abc", k=4)),
        lambda: frozenset({draw.randrange(9)}),
    ]
    holders = [
        some,
        named,
        lambda: tuple(some()),
        lambda: deque(some(), maxlen=draw.choice([None, 2])),
        lambda: OrderedDict(named()),
        lambda: defaultdict(list, named()),
        lambda: Pair(some(), named()),
        lambda: Meter(some()),
        lambda: SimpleNamespace(**named()),
    ]
    return draw.choice(leaves + holders * (depth < 3))()


@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_value_replaces_any_other(seed):
    for case in range(40):

        def make(case=case):
            model = nn.Module()
            model.value = drawn_value(random.Random(f"first {seed} {case}"))
            return model

        value = drawn_value(random.Random(f"second {seed} {case}"))
        _, loaded, state = carried_over(make, lambda model, v=value: setattr(model, "value", v))
        assert repr(loaded.value) == repr(value) and state["unsaved"] == []


def test_what_two_names_share_stays_shared():
    def make():
        model = nn.Linear(2, 2)
        model.counts, model.seen = torch.zeros(2), []
        model.inner = SimpleNamespace(counts=model.counts, seen=model.seen)
        return model

    def change(model):
        model.counts += 3
        model.seen.append(model.weight)

    _, loaded, _ = carried_over(make, change)
    assert loaded.inner.counts is loaded.counts and loaded.counts.tolist() == [3, 3]
    assert loaded.inner.seen is loaded.seen and loaded.seen[0] is loaded.weight


def test_names_part_and_join_as_they_did_in_training():
    def make():
        model = nn.Module()
        model.parted = model.other = torch.zeros(2)
        return model

    def change(model):
        model.parted, model.other = torch.ones(2), torch.ones(2)
        model.joined = model.too = torch.ones(3)

    _, loaded, _ = carried_over(make, change)
    assert loaded.parted is not loaded.other and loaded.joined is loaded.too


def test_a_setting_still_comes_from_the_code():
    before, after = nn.Dropout(0.1), nn.Dropout(0.3)
    saving = attributes_of(before)
    before.passes = 4
    attributes_of(after).load_state_dict(through_a_file(saving.state_dict()[0]))
    assert (after.p, after.passes) == (0.3, 4)


def test_a_buffer_that_has_grown_takes_its_shape_back():
    def make():
        model = nn.Module()
        model.register_buffer("queue", torch.zeros(0, 2))
        return model

    saved, loaded, _ = carried_over(make, lambda model: setattr(model, "queue", torch.ones(5, 2)))
    loaded.load_state_dict(saved.state_dict())
    assert loaded.queue.equal(torch.ones(5, 2))


def test_what_has_no_plain_form_is_named():
    *_, state = carried_over(nn.Module, lambda model: setattr(model, "lock", threading.Lock()))
    assert state["unsaved"] == ["model.lock"] and not state["values"]
