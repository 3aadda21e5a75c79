"""Inferring the plan, by trying a user's objects in a sandbox. The objects stay as they were."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from truestep.adapters.additivity import needs_whole_batches
from truestep.adapters.loss_usage import find_loss_arguments, find_loss_usage
from truestep.adapters.model_usage import (
    find_fsdp_layers,
    find_kept_in_eval,
    find_moving_weights,
    measure_forward,
)
from truestep.adapters.plan import Plan
from truestep.adapters.probe import Probe
from truestep.engine.optimizers import ClosureUse
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.user_loss import LossFunction
from truestep.utils import randomness
from truestep.utils.modules import float_type
from truestep.utils.tensors import tensors_in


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
    probe = replace(probe, plan=stored or Plan()).with_plan(kept_in_eval=kept_in_eval)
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
    probe = probe.with_plan(casts=_casts_to_the_models_type(probe))
    probe = probe.with_plan(inputs_as=_find_inputs_as(probe))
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


def _casts_to_the_models_type(probe: Probe) -> dict[str, str]:
    batch, model_type = probe.batch(), float_type(probe.model)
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
    if role not in probe.plan.casts:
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


def find_closure_use(config: OptimizerConfig, device: torch.device) -> ClosureUse | None:
    """Try the optimizer on a toy matrix. Return None if it needs no closure."""
    kind: Any = config.users_class()
    if kind is None:
        return None
    with randomness.forked(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        works_without = _try_step(config, device, with_closure=False) is not None
        moved = _try_step(config, device, with_closure=True)
    if moved is None:  # the toy doesn't suit it
        if not works_without and hasattr(kind, "first_step"):
            return ClosureUse.UNSUPPORTED
        closure = inspect.signature(kind.step).parameters.get("closure")
        is_required = closure is not None and closure.default is closure.empty
        return ClosureUse.FROM_THE_START if is_required else None
    if works_without and moved in ([], [False]):
        return None
    return ClosureUse.AFTER_A_GRADIENT if moved[:1] == [True] else ClosureUse.FROM_THE_START


def _try_step(
    config: OptimizerConfig, device: torch.device, with_closure: bool
) -> list[bool] | None:
    """Return, for each call of the closure, whether the weights had moved. None on failure."""
    start = torch.linspace(0.1, 1.0, 16, device=device).view(4, 4)
    weight, moved = nn.Parameter(start.clone()), []

    def closure() -> Tensor:
        moved.append(not weight.equal(start))
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    try:
        kind: Any = config.users_class()
        groups = [{"params": [weight], "weight_decay": 0.0}]
        optimizer = kind(groups, lr=0.1, **config.constructor_arguments())  # a rate that moves it
        getattr(optimizer, "train", lambda: None)()
        weight.grad = 2 * start
        if with_closure:
            optimizer.step(closure)
        else:
            optimizer.step()
    except Exception:
        return None
    return moved
