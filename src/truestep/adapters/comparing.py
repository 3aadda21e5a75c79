"""Finding a loss that compares examples, which needs the outputs of the whole batch at once."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep.adapters.additivity import has_own_collate
from truestep.adapters.noise import HeldNoise
from truestep.adapters.probe import PROBE_SIZE, Probe, guessing
from truestep.data.loader import LocalBatch
from truestep.distributed.layout import MicroBatchSlice
from truestep.distributed.ranks import Ranks
from truestep.engine.gradient_cache import NEEDS_ROWS, JoinedOutputs
from truestep.engine.loss_terms import summed
from truestep.errors import UsageError
from truestep.models.batch_norm import batch_norms
from truestep.task import Batch, Task, is_built_in
from truestep.tasks.user_loss import LossFunction
from truestep.utils.tensors import map_tensors


def needs_all_outputs(probe: Probe) -> bool:
    """Return whether the loss of a batch differs from its parts', but not from their outputs'."""
    task = probe.task
    may_compare = isinstance(task, LossFunction) or not (is_built_in(task) or _says_itself(task))
    most = 3 if probe.is_costly else PROBE_SIZE
    count = min(most, probe.setup.batch_size, probe.setup.most_at_once)
    if not may_compare or count < 2 or probe.setup.mode == "fsdp":
        return False
    ids, size = probe.spread_ids(count), count // 3 + 1
    with guessing():
        as_whole = probe.with_plan(collates_whole=has_own_collate(probe))
        if as_whole.plan.collates_whole and not probe.fetch(ids).has_rows():
            return False
        trials = map(as_whole.at, probe.moments)
        if any(_compares_at(at_moment, ids, size) for at_moment in trials):
            with probe.sandbox(training=False):
                joined_outputs(as_whole, ids, size)  # validation must allow it too
            return True
    return False


def _says_itself(task: Task) -> bool:
    owners = [task, *type(task).__mro__]
    return any("compares_examples" in vars(owner) for owner in owners if owner is not Task)


def _compares_at(probe: Probe, ids: Tensor, size: int) -> bool:
    def measure(losses: Callable[[], list[Tensor]]) -> list[float]:
        with probe.sandbox(training=True):
            probe.perturb_weights()
            for norm in batch_norms(probe.model):  # it mixes examples before the loss does
                norm.eval()
            with HeldNoise():
                return [loss.item() for loss in losses()]

    def of_parts() -> list[Tensor]:
        return [probe.summed_loss(part).detach() for part in _parts(probe, ids, size)[1]]

    def of_joined() -> list[Tensor]:
        whole, outputs = joined_outputs(probe, ids, size)
        return [summed(probe.task.loss(outputs, whole))[0]]

    (whole,), parts = measure(lambda: [probe.summed_loss(probe.fetch(ids))]), measure(of_parts)
    rounding = 10 * probe.rounding() * max(abs(whole), *map(abs, parts))
    if abs(whole - sum(parts)) <= rounding:
        return False
    return abs(whole - measure(of_joined)[0]) <= rounding


def _parts(probe: Probe, ids: Tensor, size: int) -> tuple[Batch, list[Batch], list[slice]]:
    """Return a batch, its micro-batches of this size, and their rows."""
    whole = probe.fetch(ids)
    rows = [slice(start, start + size) for start in range(0, len(ids), size)]
    if probe.plan.collates_whole:
        return whole, [whole.rows(part).clone() for part in rows], rows
    return whole, [probe.fetch(ids[part]) for part in rows], rows


def joined_outputs(probe: Probe, ids: Tensor, size: int) -> tuple[Batch, Any]:
    """Return a batch, and its outputs as they are joined from micro-batches of this size."""
    whole, batches, rows = _parts(probe, ids, size)
    outputs = [probe.outputs(batch) for batch in batches]
    # Apart from their tensors and addresses, the outputs must be equal to be joined.
    rests = [re.sub(r"0x\w+", "", repr(map_tensors(one, lambda _: "tensor"))) for one in outputs]
    if len(set(rests)) > 1:
        raise UsageError(f"The outputs hold more than tensors: {rests[0]:.200}. {NEEDS_ROWS}")
    local = LocalBatch(batches, list(map(MicroBatchSlice, rows)), whole)
    local.at(probe.setup.progress_at(probe.moment.step), probe.moment.phase.name)
    return whole, JoinedOutputs(local, outputs, Ranks(probe.device)).outputs
