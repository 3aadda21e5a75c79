"""Checks of a task's optional parts, and of what they can't be combined with."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from truestep.adapters.additivity import make_draws_constant
from truestep.adapters.probe import Moment, Probe
from truestep.adapters.trace import AfterEachCall, tracing
from truestep.data.loader import LocalBatch, MicroBatchSlice
from truestep.distributed.ranks import Ranks
from truestep.doctor.findings import Finding, first_line, place_of_loss
from truestep.doctor.gradient_checks import refuse_unsound_recomputation
from truestep.engine.gradient_cache import NEEDS_ROWS, JoinedOutputs
from truestep.engine.loss_terms import summed
from truestep.errors import UsageError, listed, reason_for
from truestep.observers.samples import encode_samples
from truestep.task import Batch, hook_arguments, misused_hook, overrides, user_hooks
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.tensors import map_tensors

AVOID_FSDP = "Use distributed=zero or ddp."
COMPARED = 16  # examples: so many that a contrastive loss grows little with twice as many


def refuse_helpers_named_like_hooks(probe: Probe) -> None:
    """Raise if a method with a hook's name but other argument names doesn't work as one."""
    task = probe.task
    values = {"model": probe.model, "step": 1}
    for hook in ("phases", "after_update", "samples"):
        method, expected = getattr(task, hook), hook_arguments(hook)
        names = [name.lstrip("_") for name in inspect.signature(method).parameters]
        if names[: len(expected)] == expected:
            continue
        try:
            with probe.sandbox(training=False):
                result = method(*(values[name] for name in expected))
        except Exception as error:
            raise misused_hook(task, hook, f"fails as a hook ({first_line(error)})") from error
        if hook != "after_update" and not isinstance(result, Mapping):
            raise misused_hook(task, hook, f"returns {type(result).__name__}, not a dict")


def samples_can_be_shown(probe: Probe) -> Iterator[Finding]:
    """Find samples that fail, or that the report can't show."""
    if overrides(probe.task, "samples"):
        try:
            with probe.sandbox(training=False):
                _, remarks = encode_samples(probe.task.samples(probe.model))
        except Exception as error:
            yield Finding("fault", "the task's samples", reason_for(error), "")
        else:
            yield from (Finding("warning", "the task's samples", one, "") for one in remarks)


def compared_loss_is_a_sum(probe: Probe) -> Iterator[Finding]:
    """Find a loss that compares examples and is a mean: with each example twice, a sum doubles."""
    with probe.sandbox(training=False):
        probe.perturb_weights()
        ids = probe.spread_ids(COMPARED)
        for in_phase in probe.each_phase():
            once, twice = (_mean_terms(in_phase, ids.repeat(times)) for times in (1, 2))
            for term in [term for term in once if 0 < twice[term] < 0.75 * once[term]]:
                evidence = (
                    f"Divided by weight(), it is {once[term]:.3g} for {len(ids)} examples, but "
                    f"{twice[term]:.3g} with each of them twice. So it seems to be a mean already."
                )
                fix = "Return the sum, or multiply it by len(batch)."
                yield Finding("fault", place_of_loss(in_phase, term), evidence, fix)


def micro_batches_stand_alone(probe: Probe) -> Iterator[Finding]:
    """Find a task that keeps a value in an attribute, which the next micro-batch overwrites."""
    if probe.task.compares_examples and probe.setup.splits_batches:
        yield from _joined_loss_is_the_whole(probe)
    if probe.setup.has_micro_batches and overrides(probe.task, "phases"):
        yield from _phases_keep_nothing(probe)


def _joined_loss_is_the_whole(probe: Probe) -> Iterator[Finding]:
    """Find a loss that differs when its outputs are joined from micro-batches."""

    def joined_loss(in_phase: Probe, size: int) -> float:
        whole, outputs = _joined_outputs(in_phase, probe.spread_ids(5), size)
        return float(summed(probe.task.loss(outputs, whole))[0])

    with probe.sandbox(training=False):
        probe.perturb_weights()
        with AfterEachCall(make_draws_constant):
            trials = [[joined_loss(one, size) for size in (5, 5, 3)] for one in probe.each_phase()]
    for once, again, joined in trials:
        if once == again and _differ(once, joined, probe):
            yield Finding(
                "fatal",
                place_of_loss(probe.at(Moment())),
                f"It is {once:.5g} for five examples, but {joined:.5g} in two micro-batches.",
                "Return all that it needs from forward: an attribute keeps only its last call's.",
            )


def _phases_keep_nothing(probe: Probe) -> Iterator[Finding]:
    """Find a phase whose loss depends on which batch the earlier phases saw."""
    ids = probe.spread_ids(2 * min(4, probe.setup.largest_micro_batch))
    own, other = (probe.fetch(part) for part in ids[: len(ids) // 2 * 2].view(-1, 2).T)

    def loss_after(moment: Moment, earlier: Batch) -> float:
        with probe.sandbox(training=False):
            probe.at(moment).run_earlier_phases(earlier)
            alone = probe.at(replace(moment, earlier=()))
            randomness.seed_all(0, probe.device)
            return float(sum(alone.loss_terms(own.clone()).values()))

    for moment in probe.moments:
        if moment.earlier and _differ(loss_after(moment, own), loss_after(moment, other), probe):
            yield Finding(
                "fatal",
                f"the phase {moment.phase.name}",
                "It uses what an earlier phase has kept, which is that of the last micro-batch.",
                "Compute it again, or keep to one micro-batch on each rank.",
            )
            return


def _differ(first: float, second: float, probe: Probe) -> bool:
    return abs(first - second) > 100 * probe.rounding() * max(abs(first), abs(second)) + 1e-6


def _mean_terms(probe: Probe, ids: torch.Tensor) -> dict[Any, float]:
    """Return each term of the loss on these examples, divided by their weight."""
    if probe.setup.splits_batches:
        whole, outputs = _joined_outputs(probe, ids, probe.setup.largest_micro_batch)
    else:  # its outputs may have any shape
        outputs = probe.outputs(whole := probe.fetch(ids))
    loss, terms = summed(probe.task.loss(outputs, whole))
    weight = float(probe.task.weight(whole))
    return {name: float(value) / weight for name, value in (terms.items() or [(None, loss)])}


def _joined_outputs(probe: Probe, ids: torch.Tensor, size: int) -> tuple[Batch, Any]:
    """Return a batch, and its outputs as they are joined from micro-batches of this size."""
    whole = probe.fetch(ids)
    rows = [slice(start, start + size) for start in range(0, len(ids), size)]
    if probe.plan.collates_whole:
        batches = [whole.rows(part).clone() for part in rows]
    else:
        batches = [probe.fetch(ids[part]) for part in rows]
    outputs = [probe.outputs(batch) for batch in batches]
    # Apart from their tensors and addresses, the outputs must be equal to be joined.
    rests = [re.sub(r"0x\w+", "", repr(map_tensors(one, lambda _: "tensor"))) for one in outputs]
    if len(set(rests)) > 1:
        raise UsageError(f"The outputs hold more than tensors: {rests[0]:.200}. {NEEDS_ROWS}")
    local = LocalBatch(batches, list(map(MicroBatchSlice, rows)), whole)
    local.at(probe.moment.step, probe.setup.total_steps, probe.moment.phase.name)
    return whole, JoinedOutputs(local, outputs, Ranks(probe.device)).outputs


def refuse_misfits(probe: Probe, *, recomputes: bool) -> None:
    """Raise if the model or the task can't be trained in the way that the config asks for."""
    if recomputes:
        refuse_unsound_recomputation(probe)
    if probe.setup.mode == "fsdp":
        _refuse_under_fsdp(probe)
    is_synchronised = any(isinstance(m, nn.SyncBatchNorm) for m in probe.model.modules())
    if probe.setup.has_virtual_ranks and is_synchronised:
        raise UsageError(
            "With trainer.virtual_ranks each part is normalised by itself, but the model has a "
            "SyncBatchNorm, which would mix the parts that run at the same time. Use BatchNorm."
        )
    if probe.task.compares_examples and probe.setup.splits_batches:
        with probe.sandbox(training=True):
            for in_phase in probe.each_phase():
                _joined_outputs(in_phase, probe.spread_ids(5), 3)  # unequal sizes reveal the rows


def _refuse_under_fsdp(probe: Probe) -> None:
    """Raise if the task or the model does what FSDP can't support."""
    if probe.task.compares_examples:
        raise UsageError(
            "distributed=fsdp can't run a forward pass twice with a collective in between, "
            f"as compares_examples needs. {AVOID_FSDP}"
        )
    if probe.plan.moving_weights:
        raise UsageError(
            f"A forward pass changes {listed(probe.plan.moving_weights, 4)}, which "
            f"distributed=fsdp would forget. If it is frozen, make it a buffer. {AVOID_FSDP}"
        )
    calls = []
    if "collect" in user_hooks(probe.task):
        with suppress(Exception), probe.sandbox(training=False):
            outputs = probe.outputs(batch := probe.batch(2))
            with tracing(probe.model, lambda tensor: None) as trace:
                calls = trace.calls
                probe.task.collect(probe.model, outputs, batch)
    if calls:
        raise UsageError(
            "Under distributed=fsdp all ranks must call the model equally often, "
            f"but the task's collect calls it for its own examples. {AVOID_FSDP}"
        )


def warn_unless_it_runs(probe: Probe) -> None:
    """Warn if a model that is to be sharded fails on the CPU, where it is checked."""
    try:
        with probe.sandbox(training=False):
            probe.outputs(probe.batch(1))
    except Exception as error:
        log.warning(
            "Under distributed=fsdp the model is tried on the CPU, and fails there "
            f"({first_line(error)}). So it goes unchecked, and the guesses above are untested."
        )


def try_after_update_on_shards(probe: Probe) -> None:
    """Raise if `after_update` fails on the sharded model. Every rank must call this."""
    if not overrides(probe.task, "after_update"):
        return
    with probe.sandbox(training=True), torch.no_grad():
        try:
            probe.task.after_update(probe.model, 1)
        except (RuntimeError, NotImplementedError, AssertionError) as error:
            raise UsageError(
                "Under distributed=fsdp the task's after_update gets sharded weights, "
                f"and fails on them ({first_line(error)}). {AVOID_FSDP}"
            ) from error
