"""Finding out by trial how a user's data, model and loss fit together, where they don't say."""

from collections.abc import Callable
from dataclasses import replace

import torch

from truestep.contracts import Batch
from truestep.data.examples import cast_floats, with_casts
from truestep.diagnose.leak_checks import refuse_copying
from truestep.diagnose.loss_usage import find_arguments, find_usage
from truestep.diagnose.pieces import needs_whole_batches
from truestep.diagnose.probe import Probe
from truestep.modules import float_type
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.regression import Regression
from truestep.tasks.user_loss import LossFunction
from truestep.tensors import tensors_in


def calibrate(probe: Probe, *, is_users_model: bool) -> None:
    """Floats follow the model's type, unless the user's code takes them as they are."""
    original = probe.data = replace(probe.data, spec=replace(probe.data.spec))  # a sweep shares it
    batch, dtype = probe.batch(), float_type(probe.model)
    wanted = {"inputs": dtype, "targets": torch.promote_types(dtype, torch.float32)}
    casts = {role: kind for role, kind in wanted.items() if _has_other(getattr(batch, role), kind)}

    def runs_without(role: str, attempt: Callable[[Batch], object]) -> bool:
        uncast = original.splits["train"].fetch(batch.ids, 0).to(probe.device)
        for other in casts.keys() - {role}:
            setattr(uncast, other, cast_floats(getattr(uncast, other), casts[other]))
        try:
            with probe.sandbox(training=True):
                attempt(uncast)
        except Exception:
            return False
        return True

    def apply_casts() -> None:
        names = {role: str(kind).removeprefix("torch.") for role, kind in casts.items()}
        probe.data = with_casts(original, names)

    if "inputs" in casts and is_users_model and runs_without("inputs", probe.outputs):
        del casts["inputs"]
    apply_casts()
    if isinstance(probe.task, LossFunction):
        probe.task.use(find_arguments(probe, probe.task))
    original.spec.collates_whole = probe.data.spec.collates_whole = needs_whole_batches(probe)
    if isinstance(probe.task, ReducedLoss):
        probe.task.use(find_usage(probe, probe.task))
        original.spec.loss_usage = probe.task.usage.to_plain()
    is_users_loss = not isinstance(probe.task, CrossEntropy | Regression)
    if "targets" in casts and is_users_loss:
        weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
        if runs_without("targets", lambda uncast: probe.mean_loss(uncast).backward(inputs=weights)):
            del casts["targets"]
    apply_casts()
    refuse_copying(probe)


def _has_other(value: object, dtype: torch.dtype) -> bool:
    return any(t.is_floating_point() and t.dtype != dtype for t in tensors_in(value))
