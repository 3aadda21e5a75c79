"""The cheap checks before every training, and what the start of a run says of the plan."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from truestep.adapters.probe import Probe
from truestep.doctor import data_checks, leak_checks, loss_checks, model_checks
from truestep.doctor.data_checks import meant_argument, unused_inputs
from truestep.doctor.findings import Finding, tolerantly
from truestep.doctor.gradient_checks import every_parameter_is_reached
from truestep.doctor.task_checks import compared_loss_is_sound
from truestep.engine.evaluation import finalise
from truestep.engine.history import refuse_unmeasured
from truestep.errors import UsageError, listed
from truestep.storage.state_dicts import refuse_unloadable
from truestep.task import Batch, Stateful, user_hooks
from truestep.tasks.classification import Classification
from truestep.tasks.reduced_loss import ModelLoss, ReducedLoss
from truestep.utils.console import log
from truestep.utils.modules import parts_in_eval
from truestep.utils.tensors import are_equal, main_output, map_tensors

CHEAP_CHECKS = (
    lambda probe: data_checks.values_in_batch(probe, probe.batch()),
    model_checks.no_hidden_layers,
    loss_checks.labels_fit_outputs,
    data_checks.held_out_sets_fit,
    model_checks.batch_norm_has_a_batch,
    loss_checks.outputs_are_logits,
    compared_loss_is_sound,
    data_checks.collate_keeps_its_items,
    data_checks.inputs_are_scaled,
    every_parameter_is_reached,
    leak_checks.targets_are_not_inputs,
    leak_checks.no_look_ahead,
    data_checks.inputs_reach_the_model,
)


@dataclass(frozen=True)
class Preflight:
    """What the checks found in a run that may go ahead."""

    notes: list[str]  # on what was inferred, for the banner
    warnings: list[Finding]


def preflight(probe: Probe, monitor: str | None, with_checks: bool) -> Preflight:
    """Raise on what would make training pointless, and return the rest. Nothing is changed."""
    notes = list(_describe_plan(probe))
    _refuse_unloadable_state(probe)
    warnings = list(data_checks.source_cautions(probe.data))
    if not with_checks:
        return Preflight(notes, warnings)
    notes += _describe_behaviour(probe)
    for check in CHEAP_CHECKS:
        for finding in tolerantly(check(probe)):
            if finding.severity == "fatal":
                raise UsageError(f"{finding}\n(trainer.checks=false skips these checks.)")
            if finding.severity == "untested":
                log.debug(str(finding))
            else:
                warnings.append(finding)
    _try_validation(probe, monitor)
    return Preflight(notes, warnings)


def _refuse_unloadable_state(probe: Probe) -> None:
    """Raise now, as the first save would, on state that `weights_only=True` can't load."""
    for name, part in {"model": probe.model, "task": probe.task}.items():
        if isinstance(part, Stateful):
            refuse_unloadable(part.state_dict(), name)


def _try_validation(probe: Probe, monitor: str | None) -> None:
    """Raise if validation can't work, or won't log the monitored metric."""
    try:
        names = validation_metrics(probe)
        if monitor and monitor not in names and "score" in user_hooks(probe.task):
            split = monitor.partition("/")[0]  # `score` may need all of it to give that name
            names = validation_metrics(probe, split if split in probe.data.splits else "train")
    except UsageError:
        raise
    except Exception as error:
        if "val" in probe.data.splits and _validation_needs_gradients(probe):
            raise UsageError(
                "Validation runs under no_grad, but the model or the task takes a derivative. "
                "Put that code under torch.enable_grad()."
            ) from error
        return  # if validation meets that too, it shows the traceback
    if monitor:
        refuse_unmeasured(monitor, names)


def _validation_needs_gradients(probe: Probe) -> bool:
    def evaluate(probe: Probe) -> None:
        probe.evaluate([probe.batch()])

    works_with_them = probe.succeeds(torch.enable_grad()(evaluate), training=False)
    return works_with_them and not probe.succeeds(evaluate, training=False)


def validation_metrics(probe: Probe, split: str | None = None) -> list[str]:
    """Evaluate all of a split, or else one batch. Return the names that validation will log."""
    batches: Iterable[Batch] = [probe.batch(split="val" if "val" in probe.data.splits else "train")]
    if split:
        batches = probe.batches(len(probe.data.splits[split]), split)
    with probe.sandbox(training=False):
        totals = map_tensors(probe.evaluate(batches), torch.Tensor.cpu)
        keys = finalise(probe.task, [totals], "").metrics
    return [name + key for name in probe.data.validation_sets() or ["val"] for key in keys]


def refuse_a_loss_that_is_too_good(probe: Probe, allow: Collection[str]) -> None:
    """Run the one check that needs a trained model."""
    for finding in tolerantly(leak_checks.loss_is_not_too_good(probe)):
        if finding.severity != "untested":
            finding.refuse_unless(allow)
            log.warning(str(finding))


def _describe_plan(probe: Probe) -> Iterator[str]:
    """Yield a line for each thing that truestep took the user's code to mean."""
    plan, task = probe.plan, probe.task
    for role, kind in plan.casts.items():
        yield f"the {role}' floats are cast to {kind}, for the model"
    if plan.kept_in_eval:
        yield f"frozen, and kept in eval(): {listed(plan.kept_in_eval)}"
    switched = [name for name in parts_in_eval(probe.model) if name not in plan.kept_in_eval]
    if switched and probe.model.training:
        yield f"not frozen, so taken out of eval() to train: {listed(switched)}"
    if isinstance(task, ReducedLoss):
        yield from _describe_loss(task)
    if hooks := user_hooks(task):
        yield f"the task's hooks: {listed(hooks)}"
    sizes = {m.phase.name: sum(weight.numel() for weight in m.phase.weights) for m in probe.moments}
    if None not in sizes:
        yield f"phases: {listed([f'{name} ({size:,} parameters)' for name, size in sizes.items()])}"
    if probe.compares_examples:
        yield "the loss compares examples: it gets whole batches of batch_size, in evaluation too"
    if probe.setup.splits_batches and plan.collates_whole:
        yield "each rank collates whole batches and then cuts them: padding or chance matters"
    if not plan.is_clipped:
        yield "the optimizer compares losses and gradients at several points, so none is clipped"
    if plan.inputs_as:
        arguments = "one argument" if plan.inputs_as == "one" else "several arguments"
        yield f"the model gets its inputs as {arguments}, since it fails otherwise"


def _describe_loss(task: ReducedLoss) -> Iterator[str]:
    usage = task.usage
    way_out = "task.mean_over sets this" if isinstance(task, ModelLoss) else "a Task can say else"
    yield f"the loss is {usage.divisor} ({way_out})"
    if usage.takes_main_output:
        yield "the loss gets the model's logits or first output, since it doesn't take all of them"
    if usage.aligns_targets:
        yield "the targets get the shape of the outputs"
    if usage.takes_rows:
        yield "the loss gets a row of logits for each label"


def _describe_behaviour(probe: Probe) -> Iterator[str]:
    """Yield what is harmless but worth knowing. Each line takes a forward pass to find."""
    if keys := [key for key in unused_inputs(probe) if not meant_argument(probe, key)]:
        yield f"in the data, but used by neither the model nor the loss: {listed(keys)}"
    for describe in (_describe_class_axis, _describe_running_statistics):
        with suppress(Exception):
            yield from describe(probe)


def _describe_class_axis(probe: Probe) -> Iterator[str]:
    batch = probe.batch(1)
    if isinstance(probe.task, Classification) and batch.targets.ndim > 1:
        with probe.sandbox(training=False):
            logits = main_output(probe.outputs(batch))
        if logits.shape[:-1] == logits.movedim(1, -1).shape[:-1] == batch.targets.shape:
            yield (
                "the outputs' last dimension is taken for the classes "
                "(task._target_=torch.nn.CrossEntropyLoss takes the second)"
            )


def _describe_running_statistics(probe: Probe) -> Iterator[str]:
    has_buffers = next(probe.model.buffers(), None) is not None
    if not (probe.setup.has_virtual_ranks and (has_buffers or probe.plan.moving_weights)):
        return
    with probe.sandbox(training=True):
        before = {name: buffer.clone() for name, buffer in probe.model.named_buffers()}
        probe.outputs(probe.batch())
        after = dict(probe.model.named_buffers())
        moved = [name for name, value in before.items() if not are_equal(value, after[name])]
    moved += probe.plan.moving_weights
    if moved:
        yield (
            f"the run keeps only what the first virtual rank makes of {listed(moved, 4)}, "
            "so that sees its part of each batch, and no other examples"
        )
