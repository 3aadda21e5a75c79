"""Checks of a task's optional parts, and of what they can't be combined with."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from types import CodeType
from typing import Any

import torch
from torch import nn

from truestep.adapters.comparing import joined_outputs
from truestep.adapters.noise import HeldNoise
from truestep.adapters.probe import Moment, Probe
from truestep.adapters.trace import tracing
from truestep.doctor.findings import Finding, place_of_loss
from truestep.doctor.gradient_checks import refuse_unsound_recomputation
from truestep.engine.loss_terms import summed
from truestep.errors import UsageError, first_line, listed, reason_for, refuse_unless_allowed
from truestep.observers.samples import encode_samples
from truestep.state.snapshot import Change, Snapshot
from truestep.task import Batch, Task, hook_arguments, misused_hook, overrides, user_hooks
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.tensors import tensors_in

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


def refuse_model_of_another_trainer(model: nn.Module) -> None:
    """Raise if a model says itself how it is trained. Call this where no task takes that up."""
    if callable(getattr(model, "training_step", None)):
        raise UsageError(
            f"{type(model).__name__} has a training_step, as for Lightning, which truestep would "
            "never call. Put its loss in a truestep.Task, and give fit what configure_optimizers "
            "builds as optimizer= and scheduler= (in a config: task._target_, optimizer._target_). "
            "If a built-in loss is right, name it, as in task=classification."
        )


def refuse_misspelt_hooks(task: Task, allow: Collection[str]) -> None:
    """Raise if a method that nothing calls has nearly a hook's name, and that hook's arguments."""
    hooks = [name for name in vars(Task) if inspect.isfunction(getattr(Task, name))]
    own = [base for base in type(task).__mro__ if base not in (*Task.__mro__, *nn.Module.__mro__)]
    own = [base for base in own if not base.__module__.startswith("truestep.")]
    methods = {k: v for base in own for k, v in vars(base).items() if inspect.isroutine(v)}
    functions = [inspect.unwrap(getattr(method, "__func__", method)) for method in methods.values()]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    used = {name for code in _with_inner(codes) for name in code.co_names}
    for name in (name for name in methods if name[0] != "_" and name not in (*hooks, *used)):
        given = [one.lstrip("_") for one in inspect.signature(getattr(task, name)).parameters]
        for hook in (hook for hook in hooks if not overrides(task, hook)):
            likeness = SequenceMatcher(None, name.lower(), hook).ratio()
            wanted = hook_arguments(hook)
            is_renamed = len(given) == len(wanted) and likeness >= 0.85
            if is_renamed or (given == wanted and (likeness >= 0.65 or hook in name)):
                problem = (
                    f"{type(task).__name__}.{name} is never called: truestep calls the method "
                    f"{hook}({', '.join(wanted)}). Rename it."
                )
                refuse_unless_allowed("misspelt_hook", allow, problem)


def _with_inner(codes: list[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        yield from _with_inner(list(filter(inspect.iscode, code.co_consts)))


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


def compared_loss_is_sound(probe: Probe) -> Iterator[Finding]:
    """Check a loss that its task declares to compare examples."""
    if probe.task.compares_examples:
        if probe.setup.splits_batches:
            yield from _joined_loss_is_the_whole(probe)
        yield from _compared_loss_is_a_sum(probe)


def _compared_loss_is_a_sum(probe: Probe) -> Iterator[Finding]:
    """Find a loss that compares examples and is a mean: with each example twice, a sum doubles."""
    with probe.sandbox(training=False):
        probe.perturb_weights()
        ids = probe.spread_ids(COMPARED)
        for in_phase in probe.each_phase():
            with HeldNoise():
                once, again, twice = (_mean_terms(in_phase, ids.repeat(n)) for n in (1, 1, 2))
            steady = [term for term in once if not _differ(once[term], again[term], probe)]
            for term in [term for term in steady if 0 < twice[term] < 0.75 * once[term]]:
                evidence = (
                    f"Divided by weight(), it is {once[term]:.3g} for {len(ids)} examples, but "
                    f"{twice[term]:.3g} with each of them twice. So it seems to be a mean already."
                )
                fix = "Return the sum, or multiply it by len(batch)."
                yield Finding("fault", place_of_loss(in_phase, term), evidence, fix, "mean_loss")


def _joined_loss_is_the_whole(probe: Probe) -> Iterator[Finding]:
    """Find a loss that differs when its outputs are joined from micro-batches."""

    def joined_loss(in_phase: Probe, size: int) -> float:
        whole, outputs = joined_outputs(in_phase, probe.spread_ids(5), size)
        return float(summed(probe.task.loss(outputs, whole))[0])

    with probe.sandbox(training=False):
        probe.perturb_weights()
        with HeldNoise():
            trials = [[joined_loss(one, size) for size in (5, 5, 3)] for one in probe.each_phase()]
    for once, again, joined in trials:
        if not _differ(once, again, probe) and _differ(once, joined, probe):
            yield Finding(
                "fatal",
                place_of_loss(probe.at(Moment())),
                f"It is {once:.5g} for five examples, but {joined:.5g} in two micro-batches.",
                "Return all that it needs from forward: an attribute keeps only its last call's.",
            )


def _refuse_phases_that_keep_a_batch(probe: Probe) -> None:
    """Raise if a phase reads what an earlier one has kept of its micro-batch."""
    ids = probe.spread_ids(2 * min(3, probe.setup.largest_micro_batch))
    own, other = (probe.fetch(part) for part in ids[: len(ids) // 2 * 2].view(-1, 2).T)

    def loss_after(moment: Moment, earlier: Batch, seed: int) -> tuple[float, list[str]]:
        """Return the phase's loss, and the names of what was kept with a row for each example."""
        with probe.sandbox(training=True):
            randomness.seed_all(seed, probe.device)
            with Snapshot(probe.reachable()) as snapshot:
                probe.at(moment).run_earlier_phases(earlier)
                kept = [change.name for change in snapshot.changes() if _is_of(change, earlier)]
            randomness.seed_all(0, probe.device)
            terms = probe.at(replace(moment, earlier=())).loss_terms(own.clone())
            return sum(term.item() for term in terms.values()), kept

    for moment in (moment for moment in probe.moments if moment.earlier):
        (first, kept), (second, _) = loss_after(moment, own, 1), loss_after(moment, other, 2)
        if kept and _differ(first, second, probe):
            raise UsageError(
                f"The phase {moment.phase.name} uses what an earlier phase has kept in "
                f"{listed(kept, 4)}, which is that of the last micro-batch. "
                "Compute it again, or keep to one micro-batch on each rank."
            )


def _is_of(change: Change, batch: Batch) -> bool:
    """Return whether a changed value has a graph, or rows that follow the batch's size."""
    tensors = tensors_in(change.value)
    return any(t.grad_fn or (t.ndim and len(t) % len(batch) == 0) for t in tensors)


def _differ(first: float, second: float, probe: Probe) -> bool:
    return abs(first - second) > 100 * probe.rounding() * max(abs(first), abs(second)) + 1e-6


def _mean_terms(probe: Probe, ids: torch.Tensor) -> dict[Any, float]:
    """Return each term of the loss on these examples, divided by their weight."""
    if probe.setup.splits_batches:
        whole, outputs = joined_outputs(probe, ids, probe.setup.largest_micro_batch)
    else:  # its outputs may have any shape
        outputs = probe.outputs(whole := probe.fetch(ids))
    loss, terms = summed(probe.task.loss(outputs, whole))
    weight = float(probe.task.weight(whole))
    return {name: float(value) / weight for name, value in (terms.items() or [(None, loss)])}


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
    if probe.setup.has_micro_batches and overrides(probe.task, "phases"):
        _refuse_phases_that_keep_a_batch(probe)
    if probe.task.compares_examples and probe.setup.splits_batches:
        with probe.sandbox(training=True):
            for in_phase in probe.each_phase():
                joined_outputs(in_phase, probe.spread_ids(5), 3)  # unequal sizes reveal the rows


def _refuse_under_fsdp(probe: Probe) -> None:
    """Raise if the task or the model does what FSDP can't support."""
    if probe.compares_examples:
        raise UsageError(
            "distributed=fsdp can't run a forward pass twice with a collective in between, "
            f"as a loss with compares_examples needs. {AVOID_FSDP}"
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
