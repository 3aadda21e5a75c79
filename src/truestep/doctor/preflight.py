"""The cheap checks that run before every training. No bit of the run changes."""

import logging
from collections.abc import Iterable

from truestep.adapters.probe import Probe
from truestep.doctor import leak_checks, loss_checks, model_checks, state_checks
from truestep.doctor.data_checks import (
    cautions_of_the_reader,
    held_out_sets_fit,
    inputs_reach_the_model,
    values_in_batch,
)
from truestep.doctor.findings import tolerantly
from truestep.doctor.gradient_checks import every_parameter_is_reached
from truestep.doctor.task_checks import hooks_are_used, passes_stand_alone
from truestep.engine.evaluation import Accumulator
from truestep.engine.history import refuse_unmeasured
from truestep.errors import UsageError
from truestep.hooks import hooks_of
from truestep.task import Batch

log = logging.getLogger(__name__)

CHEAP_CHECKS = (
    lambda probe: values_in_batch(probe, probe.batch()),
    model_checks.no_hidden_layers,
    loss_checks.labels_fit_outputs,
    held_out_sets_fit,
    model_checks.batch_norm_has_a_batch,
    loss_checks.outputs_are_logits,
    passes_stand_alone,
    loss_checks.loss_adds_up,
    loss_checks.metrics_are_means,
    model_checks.inputs_are_scaled,
    every_parameter_is_reached,
    leak_checks.targets_are_not_inputs,
    model_checks.no_look_ahead,
    state_checks.data_is_repeatable,
    state_checks.no_unsaved_state,
    inputs_reach_the_model,
    hooks_are_used,
)


def preflight(probe: Probe, monitor: str | None, with_checks: bool) -> list[str]:
    """Raises on what would make training pointless, and returns the rest as warnings."""
    state_checks.refuse_unloadable_state(probe)  # as the first save would
    warnings = list(map(str, cautions_of_the_reader(probe)))  # which are known by now
    if not with_checks:
        return warnings
    for check in CHEAP_CHECKS:
        for finding in tolerantly(check(probe)):
            if finding.severity == "fatal":
                raise UsageError(f"{finding}\n(trainer.checks=false skips these checks.)")
            if finding.severity == "untested":
                log.debug(str(finding))
            else:
                warnings.append(str(finding))
    _try_validation(probe, monitor)
    return warnings


def _try_validation(probe: Probe, monitor: str | None) -> None:
    try:
        names = validation_metrics(probe, [probe.batch()])
        if monitor and monitor not in names and hooks_of(probe.task).score:
            split = monitor.partition("/")[0]  # a name may need all of it
            split = split if split in probe.data.splits else "train"
            names = validation_metrics(probe, probe.batches(len(probe.data.splits[split]), split))
    except UsageError:
        raise
    except Exception as error:
        if "does not require grad" in str(error) and "val" in probe.data.splits:
            raise UsageError(
                "Validation runs under no_grad, but the model or the task takes a derivative. "
                "Put that code under torch.enable_grad()."
            ) from error
        return  # if validation meets that too, it shows the traceback
    if monitor:
        refuse_unmeasured(monitor, names)


def validation_metrics(probe: Probe, batches: Iterable[Batch]) -> list[str]:
    with probe.sandbox(training=False):
        accumulator = Accumulator(probe.task, probe.model)
        for batch in batches:
            accumulator.add(probe.outputs(batch), batch)
        names = [
            key.partition("/")[2] for key in accumulator.finalise([accumulator.state()], "").metrics
        ]
    return [
        f"{split}/{name}" for split in probe.data.validation_sets() or ["val"] for name in names
    ]


def warn_if_loss_is_too_good(probe: Probe) -> None:
    """The one check that needs a trained model."""
    for finding in tolerantly(leak_checks.loss_is_not_too_good(probe)):
        if finding.severity != "untested":
            log.warning(str(finding))
