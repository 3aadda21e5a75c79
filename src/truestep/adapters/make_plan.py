"""Inferring the plan, by trying a user's objects in a sandbox. The objects stay as they were."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from truestep.adapters.loss_usage import find_loss_arguments, find_loss_usage
from truestep.adapters.model_usage import (
    find_fsdp_layers,
    find_kept_in_eval,
    find_moving_weights,
    measure_forward,
)
from truestep.adapters.optimizer_usage import find_closure_use
from truestep.adapters.pieces import needs_whole_batches
from truestep.adapters.plan import Casts, Plan
from truestep.adapters.probe import Probe
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.regression import Regression
from truestep.tasks.user_loss import LossFunction
from truestep.utils.modules import float_type
from truestep.utils.tensors import tensors_in

Attempt = Callable[[Probe], object]


def make_plan(
    probe: Probe,
    stored: Plan | None,
    frozen: Mapping[str, bool],
    optimizer: OptimizerConfig,
    is_users_model: bool,
) -> Plan:
    """Infer how the objects fit together. A resumed run keeps what its `stored` plan says.

    `frozen` has the parameters that model.freeze names, and whether each was trainable before.
    """
    kept_in_eval = find_kept_in_eval(probe.model, frozen)
    probe = probe.following(replace(stored or Plan(), kept_in_eval=kept_in_eval))
    if stored is None:
        probe = _fit_batches_and_loss(probe, is_users_model)
    work, widest_output = measure_forward(probe)
    return replace(
        probe.plan,
        moving_weights=find_moving_weights(probe),
        work=work,
        widest_output=widest_output,
        fsdp_layers=find_fsdp_layers(probe) if probe.setup.mode == "fsdp" else (),
        closure_use=find_closure_use(optimizer, probe.device),
    )


def _fit_batches_and_loss(probe: Probe, is_users_model: bool) -> Probe:
    """Find the casts, the model's arguments and the use of the loss, each given the ones before.

    Floats follow the model's type, unless the user's code takes them as they are.
    """
    probe = _with(probe, casts=_casts_to_the_models_type(probe))
    probe = _with(probe, inputs_as=_find_inputs_as(probe))
    if is_users_model:  # a loss function sees no inputs, and can't be called yet
        is_function = isinstance(probe.task, LossFunction)
        probe = _without_needless_cast(
            probe, "inputs", _forward if is_function else _train_and_validate
        )
    if isinstance(probe.task, LossFunction):
        probe = _with(probe, loss_usage=find_loss_arguments(probe, probe.task))
    probe = _with(probe, collates_whole=needs_whole_batches(probe))
    if isinstance(probe.task, ReducedLoss):
        probe = _with(probe, loss_usage=find_loss_usage(probe, probe.task))
    if not isinstance(probe.task, CrossEntropy | Regression):
        probe = _without_needless_cast(probe, "targets", _train_and_validate)
    return probe


def _with(probe: Probe, **found: Any) -> Probe:
    return probe.following(replace(probe.plan, **found))


def _casts_to_the_models_type(probe: Probe) -> Casts:
    def cast_for(value: object, dtype: torch.dtype) -> str | None:
        has_other = any(t.is_floating_point() and t.dtype != dtype for t in tensors_in(value))
        return str(dtype).removeprefix("torch.") if has_other else None

    batch, dtype = probe.batch(), float_type(probe.model)
    target_type = torch.promote_types(dtype, torch.float32)
    return Casts(cast_for(batch.inputs, dtype), cast_for(batch.targets, target_type))


def _find_inputs_as(probe: Probe) -> str | None:
    """Try the ways to pass inputs: no signature tells whether `forward(batch)` wants a dict."""
    if isinstance(probe.batch().inputs, torch.Tensor):
        return None
    for way in (None, "one", "several"):
        for casts in dict.fromkeys([Casts(), probe.plan.casts]):
            if _succeeds(_with(probe, inputs_as=way, casts=casts), _forward):
                return way
    return None


def _without_needless_cast(probe: Probe, role: str, attempt: Attempt) -> Probe:
    if getattr(probe.plan.casts, role) is None:
        return probe
    without = _with(probe, casts=probe.plan.casts._replace(**{role: None}))
    return without if _succeeds(without, attempt) else probe


def _succeeds(probe: Probe, attempt: Attempt) -> bool:
    try:
        with probe.sandbox(training=True):
            attempt(probe)
    except Exception:
        return False
    return True


def _forward(probe: Probe) -> None:
    probe.outputs(probe.batch().clone())


def _train_and_validate(probe: Probe) -> None:
    batch = probe.batch()
    weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
    with ExitStack() as hooks:
        for weight in weights:  # all gradients together would be as large as the model
            hooks.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
        for in_phase in probe.each_phase():
            in_phase.mean_loss(batch.clone()).backward(inputs=weights)
    if "val" in probe.data.splits:
        with probe.sandbox(training=False):
            probe.mean_loss(batch.clone())
            probe.task.metrics(probe.outputs(batch.clone()), batch)


def _drop_gradient(weight: torch.Tensor) -> None:
    weight.grad = None
