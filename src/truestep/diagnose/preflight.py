"""The cheap checks that run before every training, on a copy, so that no bit of the run changes."""

import torch

from truestep.diagnose import loss_checks, model_checks
from truestep.diagnose.data_checks import values_in_batch
from truestep.diagnose.gradient_checks import every_parameter_is_reached
from truestep.diagnose.probe import Probe
from truestep.engine.evaluation import Accumulator
from truestep.engine.loader import is_out_of_memory
from truestep.errors import UsageError, did_you_mean, listed

CHEAP_CHECKS = (
    lambda probe: values_in_batch(probe, probe.batch()),
    model_checks.no_hidden_layers,
    loss_checks.labels_fit_outputs,
    model_checks.batch_norm_has_a_batch,
    loss_checks.outputs_are_logits,
    loss_checks.loss_adds_up,
    model_checks.inputs_are_scaled,
    every_parameter_is_reached,
)


def preflight(probe: Probe, monitor: str, with_checks: bool) -> list[str]:
    """Raises on what would make training pointless, and returns the rest as warnings."""
    warnings = []
    try:
        for check in CHEAP_CHECKS if with_checks else ():
            for finding in check(probe):
                if finding.severity == "fatal":
                    raise UsageError(f"{finding}\n(trainer.checks=false skips these checks.)")
                warnings.append(str(finding))
        _check_monitor(probe, monitor)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):  # the loop will meet that too, and knows what to do
            raise
    return warnings


def _check_monitor(probe: Probe, monitor: str) -> None:
    with probe.copied(training=False) as clone, torch.no_grad():
        batch = clone.batch()
        accumulator = Accumulator(clone.task)
        accumulator.add(clone.outputs(batch), batch)
    names = list(accumulator.finalise([accumulator.state()], "val").metrics)
    if monitor not in names:
        raise UsageError(
            f"trainer.monitor={monitor} is not measured in this run.{did_you_mean(monitor, names)} "
            f"There are {listed(names)}."
        )
