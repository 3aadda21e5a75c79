"""Checks of a task's optional parts, and of what they can't be combined with."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from truestep.contracts import Batch
from truestep.diagnose.probe import Finding, Probe
from truestep.diagnose.trace import tracing
from truestep.engine.joined_outputs import JoinedOutputs
from truestep.engine.loader import LocalBatch
from truestep.engine.ranks import Ranks
from truestep.engine.stream import Pass
from truestep.engine.terms import summed
from truestep.errors import UsageError, reason_for
from truestep.hooks import hooks_of, near_misses
from truestep.observers.samples import encode_samples

USE_ANOTHER = "Use distributed=zero or ddp."
COMPARED = 16  # enough for a contrastive loss to grow little with twice as many


def hooks_are_used(probe: Probe) -> Iterator[Finding]:
    for problem in near_misses(probe.task):
        yield Finding("warning", type(probe.task).__name__, problem, "")


def samples_can_be_shown(probe: Probe) -> Iterator[Finding]:
    if samples := hooks_of(probe.task).samples:
        try:
            with probe.sandbox(training=False):
                _, remarks = encode_samples(samples(probe.model))
        except Exception as error:
            yield Finding("fault", "the task's samples", reason_for(error), "")
        else:
            yield from (Finding("warning", "the task's samples", one, "") for one in remarks)


def compared_loss_is_a_sum(probe: Probe) -> Iterator[Finding]:
    """It needn't add up over examples, but with each example twice it should about double."""
    with probe.sandbox(training=False):
        probe.shake_weights()
        ids = probe.spread_ids(COMPARED)
        findings = []
        for _ in probe.each_phase():
            once, twice = (_mean_terms(probe, ids.repeat(times)) for times in (1, 2))
            for term in (term for term in once if 0 < twice[term] < 0.75 * once[term]):
                evidence = (
                    f"Divided by weight(), it is {once[term]:.3g} for {len(ids)} examples, but "
                    f"{twice[term]:.3g} with each of them twice. So it seems to be a mean already."
                )
                mend = "Return the sum, or multiply it by len(batch)."
                findings.append(Finding("fault", probe.place_of_loss(term), evidence, mend))
    yield from findings


def _mean_terms(probe: Probe, ids: torch.Tensor) -> dict[Any, float]:
    if probe.splits_batches:
        whole, outputs = _in_passes(probe, ids, probe.largest_pass)
    else:  # its outputs may have any shape
        outputs = probe.outputs(whole := probe.fetch(ids))
    loss, terms = summed(probe.task.loss(outputs, whole))
    weight = float(probe.task.weight(whole))
    return {name: float(value) / weight for name, value in (terms.items() or [(None, loss)])}


def _in_passes(probe: Probe, ids: torch.Tensor, size: int) -> tuple[Batch, Any]:
    """A batch, and its outputs as they are joined from passes of this size."""
    whole = probe.fetch(ids)
    rows = [slice(start, start + size) for start in range(0, len(ids), size)]
    if probe.data.spec.collates_whole:
        batches = [whole._rows(part)._copy() for part in rows]
    else:
        batches = [probe.fetch(ids[part]) for part in rows]
    outputs = [probe.outputs(batch) for batch in batches]
    local = LocalBatch(batches, list(map(Pass, rows)), whole)
    local.at(probe.moment.step, probe.total_steps, probe.moment.phase.name)
    return whole, JoinedOutputs(local, outputs, Ranks(probe.device)).outputs


def refuse_misfits(probe: Probe) -> None:
    is_synchronised = any(isinstance(m, nn.SyncBatchNorm) for m in probe.model.modules())
    if probe.has_virtual_ranks and is_synchronised:
        raise UsageError(
            "With trainer.virtual_ranks each part is normalised by itself, but the model has a "
            "SyncBatchNorm, which would mix the parts that run at the same time. Use BatchNorm."
        )
    if probe.task.compares_examples and probe.splits_batches:
        with probe.sandbox(training=True):
            for _ in probe.each_phase():
                _in_passes(probe, probe.spread_ids(5), 3)  # two sizes show what has rows


def refuse_under_fsdp(probe: Probe) -> None:
    if probe.task.compares_examples:
        raise UsageError(
            "distributed=fsdp can't run a pass twice with an exchange between the two, "
            f"as compares_examples needs. {USE_ANOTHER}"
        )
    calls = []
    if collect := hooks_of(probe.task).collect:
        with suppress(Exception), probe.sandbox(training=False):
            outputs = probe.outputs(batch := probe.batch(2))
            with tracing(probe.model, lambda tensor: None) as trace:
                calls = trace.calls
                collect(probe.model, outputs, batch)
    if calls:
        raise UsageError(
            "Under distributed=fsdp all ranks must call the model equally often, "
            f"but the task's collect calls it for its own examples. {USE_ANOTHER}"
        )


def try_after_update_on_shards(probe: Probe) -> None:
    """Collective, once the model is sharded."""
    if (after_update := hooks_of(probe.task).after_update) is None:
        return
    with probe.sandbox(training=True), torch.no_grad():
        try:
            after_update(probe.model, 1)
        except (RuntimeError, NotImplementedError, AssertionError) as error:
            problem = reason_for(error).partition("\n")[0]
            raise UsageError(
                "Under distributed=fsdp the task's after_update gets sharded weights, "
                f"and fails on them ({problem}). {USE_ANOTHER}"
            ) from error
