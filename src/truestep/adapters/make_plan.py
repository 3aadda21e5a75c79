"""Inferring the plan, by trying a user's objects in a sandbox. The objects stay as they were."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch

from truestep.adapters.additivity import has_own_collate, needs_whole_batches
from truestep.adapters.comparing import needs_all_outputs
from truestep.adapters.fsdp_units import find_fsdp_units
from truestep.adapters.loss_usage import find_loss_arguments, find_loss_usage
from truestep.adapters.model_usage import (
    find_kept_in_eval,
    find_moving_weights,
    has_running_attributes,
    measure_forward,
)
from truestep.adapters.optimizer_usage import find_closure_use, find_unshardable_state
from truestep.adapters.plan import Plan
from truestep.adapters.probe import Probe
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.user_loss import LossFunction
from truestep.utils.devices import is_out_of_memory, widest_float
from truestep.utils.modules import float_type
from truestep.utils.randomness import CPU
from truestep.utils.tensors import tensors_in


def make_plan(
    probe: Probe,
    stored: Plan | None,
    frozen: Mapping[str, bool],
    optimizer: OptimizerConfig,
    users: Collection[str],
) -> Plan:
    """Infer how the objects fit together. A resumed run keeps what its `stored` plan says.

    `frozen` has the parameters that model.freeze names, and whether each was trainable before.
    `users` names the config groups that are the user's own code.
    """
    is_built_in = {"model", "task", "optimizer", "scheduler"}.isdisjoint(users)
    kept_in_eval = find_kept_in_eval(probe.model, frozen)
    probe = replace(probe, plan=stored or Plan())
    probe = probe.with_plan(kept_in_eval=kept_in_eval, is_built_in=is_built_in)
    while True:
        try:
            return _infer(probe, optimizer, users, is_new=stored is None)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or probe.setup.most_at_once == 1:
                raise
        probe = probe.with_at_most(probe.setup.most_at_once // 2)


def _infer(
    probe: Probe, optimizer: OptimizerConfig, users: Collection[str], *, is_new: bool
) -> Plan:
    probe = _with_needed_autocast(probe)
    if is_new:
        probe = probe.with_plan(pads_text=_needs_padded_text(probe))
        probe = _fit_batches_and_loss(probe, "model" in users)
    probe = probe.with_plan(**measure_forward(probe))
    if is_new and needs_all_outputs(probe):
        probe = probe.with_plan(compares_examples=True, collates_whole=has_own_collate(probe))
    if "optimizer" in users:
        unshardable = tuple(find_unshardable_state(probe, optimizer))
        closure_use = find_closure_use(probe, optimizer)
        probe = probe.with_plan(closure_use=closure_use, unshardable_state=unshardable)
    return replace(
        probe.plan,
        moving_weights=find_moving_weights(probe),
        has_running_attributes=not probe.plan.is_built_in and has_running_attributes(probe),
        fsdp_units=find_fsdp_units(probe) if probe.setup.mode == "fsdp" else (),
    )


def _with_needed_autocast(probe: Probe) -> Probe:
    """Keep autocast on outside training too, as a bf16 backbone with an fp32 head needs."""
    types = {weight.dtype for weight in probe.model.parameters() if weight.is_floating_point()}
    if len(types) < 2 or probe.setup.precision == "fp32" or probe.plan.needed_autocast:
        return probe
    if with_callable_model(probe).succeeds(_forward, training=False):
        return probe
    return probe.with_plan(needed_autocast=probe.setup.precision)


def _needs_padded_text(probe: Probe) -> bool:
    """Return whether a text's last window is padded. A user's loss may not know the padding."""
    if probe.data.spec.kind != "text" or probe.has_standard_loss:
        return True

    def forward_short(probe: Probe) -> None:
        batch = probe.batch(1)
        probe.outputs(replace(batch, inputs=batch.inputs[:, :1], targets=batch.targets[:, :1]))

    return not probe.succeeds(forward_short, training=False)


def _fit_batches_and_loss(probe: Probe, is_users_model: bool) -> Probe:
    """Find the casts, the model's arguments and the use of the loss, each given the ones before.

    Floats follow the model's type, unless the user's code takes them as they are.
    """
    probe = with_callable_model(probe)
    if is_users_model:  # a loss function sees no inputs, and can't be called yet
        action = _forward if isinstance(probe.task, LossFunction) else _train_and_validate
        probe = _without_needless_cast(probe, "inputs", action)
    if isinstance(probe.task, LossFunction):
        probe = probe.with_plan(loss_usage=find_loss_arguments(probe, probe.task))
    probe = probe.with_plan(collates_whole=needs_whole_batches(probe))
    if isinstance(probe.task, ReducedLoss):
        probe = probe.with_plan(loss_usage=find_loss_usage(probe, probe.task))
    if not probe.has_standard_loss:
        probe = _without_needless_cast(probe, "targets", _train_and_validate)
    return probe


def with_callable_model(probe: Probe) -> Probe:
    """Return a probe whose batches have the model's float type, and are passed as it takes them."""
    probe = probe.with_plan(casts=_casts_to_the_models_type(probe))
    return probe.with_plan(inputs_as=_find_inputs_as(probe))


def _casts_to_the_models_type(probe: Probe) -> dict[str, str]:
    # As it is on the CPU, since a device without float64 gets float32 anyway.
    batch, model_type = replace(probe, device=CPU).batch(), float_type(probe.model)
    wanted = {"inputs": model_type, "targets": torch.promote_types(model_type, torch.float32)}
    casts = {}
    for role, dtype in wanted.items():
        tensors = tensors_in(getattr(batch, role))
        if any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors):
            casts[role] = str(dtype).removeprefix("torch.")
    return casts


def _find_inputs_as(probe: Probe) -> str | None:
    """Try the ways to pass inputs: no signature tells whether `forward(batch)` wants a dict."""
    if isinstance(probe.batch().inputs, torch.Tensor):
        return None
    for way in (None, "one", "several"):
        for casts in ({}, probe.plan.casts):
            if probe.with_plan(inputs_as=way, casts=casts).succeeds(_forward, training=True):
                return way
    return None


def _without_needless_cast(probe: Probe, role: str, action: Callable[[Probe], object]) -> Probe:
    """Drop the cast of the inputs or the targets if the action works without it."""
    if role not in probe.plan.casts or widest_float(probe.device) != torch.float64:
        return probe
    without = probe.with_plan(casts={k: v for k, v in probe.plan.casts.items() if k != role})
    return without if without.succeeds(action, training=True) else probe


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
