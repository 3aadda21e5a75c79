"""Finding how many first updates are the same in runs that differ in schedule and length."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.config.schema import Config
from truestep.distributed.replica import Replica
from truestep.engine.optimizers import OptimizerSet, optimizers_in
from truestep.run.assembly import build_schedule
from truestep.run.components import Objects, schedule_inputs
from truestep.task import overrides
from truestep.utils import randomness


class Parting(NamedTuple):
    trunk: str  # a run that comes earlier in the family
    step: int  # the number of updates that both have in common


def family_tree(
    family: Mapping[str, Config], objects: Objects, model: Replica
) -> dict[str, Parting]:
    """Step all schedules side by side, and return where each run but the first leaves another.

    Along this tree, every update that several runs have in common is computed once.
    """
    config, tree = objects.config, dict[str, Parting]()
    with randomness.forked(), config.optimizer.kept(), config.scheduler.kept():
        optimizer = config.optimizer.build(model)
        updates = {name: _updates(own, objects, optimizer) for name, own in family.items()}
        alike, steps = [list(family)], count()
        while alike:
            step, still_alike = next(steps), []
            for names in alike:
                by_update = defaultdict(list)
                for name in names:
                    by_update[next(updates[name], object())].append(name)
                _, *leaving = by_update.values()
                tree |= {first: Parting(names[0], step) for first, *_ in leaving}
                still_alike += [same for same in by_update.values() if len(same) > 1]
            alike = still_alike
    return tree


def _updates(config: Config, objects: Objects, built: Optimizer) -> Iterator[Hashable]:
    """Yield what the schedule and the length make of each update, or nothing if that is unknown.

    The last update is left out, since it is evaluated and logged whatever its number.
    """
    try:
        length = schedule_inputs(config.with_batch_size(objects.data.spec.batch_size), objects.data)
        optimizer = _dummy_of(built)
        schedule = build_schedule(config, optimizer, length)
        state = {key: value for key, value in schedule.state_dict().items() if key != "attributes"}
        known: list[Any] = [type(schedule), config.trainer.eval_every or length.steps_per_epoch]
        is_users = config.scheduler.has_own_scheduler()
        # Where the rates follow from training itself, only the same scheduler is sure to agree.
        if schedule.interval != "step" or (is_users and overrides(objects.task, "before_step")):
            known += [config.scheduler, state]
        elif not is_users:
            known.append(state)  # a branch takes over its trunk's warm-up
        throughout = repr(known)
        for _ in range(length.total_steps - 1):
            yield throughout, repr([_settings(group) for group in optimizer.param_groups])
            schedule.step()
    except Exception:  # the run itself will say what is wrong, if it is more than the dummy
        return


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's settings, with tensors as numbers, since they print only a few digits."""
    own = {key: value for key, value in group.items() if key != "params"}
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in own.items()}


def _dummy_of(built: Optimizer) -> Optimizer:
    """Return an optimizer with the same groups, but without the model's weights."""
    dummies = [
        Optimizer(
            [_settings(g) | {"params": [torch.zeros(1)]} for g in one.param_groups], one.defaults
        )
        for one in optimizers_in(built)
    ]
    members = {str(number): dummy for number, dummy in enumerate(dummies)}
    return OptimizerSet(members, by_phase=False) if isinstance(built, OptimizerSet) else dummies[0]
