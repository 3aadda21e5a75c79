"""Finding out by trial how a user's data, model and loss fit together, where they don't say."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from truestep.adapters.loss_usage import find_arguments, find_usage
from truestep.adapters.pieces import needs_whole_batches
from truestep.adapters.probe import Probe
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import cast_floats, with_casts
from truestep.doctor.leak_checks import refuse_copying
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.regression import Regression
from truestep.tasks.user_loss import LossFunction
from truestep.utils.calling import as_arguments
from truestep.utils.modules import float_type
from truestep.utils.tensors import tensors_in

Casts = dict[str, torch.dtype]  # for a batch's `inputs` and `targets`


def calibrate(probe: Probe, *, is_users_model: bool) -> None:
    """Floats follow the model's type, unless the user's code takes them as they are."""
    original = probe.data = replace(probe.data, spec=replace(probe.data.spec))  # a sweep shares it
    casts = _casts_to_the_models_type(probe)
    _choose_arguments(probe, casts)
    batch = probe.batch()

    def drop_needless_cast(role: str, attempt: Callable[[Probe, Batch], object]) -> None:
        others = {other: kind for other, kind in casts.items() if other != role}
        if role in casts and _succeeds(probe, attempt, _cast(batch, others)):
            del casts[role]

    def apply_casts() -> None:
        names = {role: str(kind).removeprefix("torch.") for role, kind in casts.items()}
        probe.data = with_casts(original, names)

    if is_users_model:  # a loss function sees no inputs, and can't be called yet
        is_function = isinstance(probe.task, LossFunction)
        drop_needless_cast("inputs", Probe.outputs if is_function else _train_and_validate)
    apply_casts()
    if isinstance(probe.task, LossFunction):
        probe.task.use(find_arguments(probe, probe.task))
    original.spec.collates_whole = probe.data.spec.collates_whole = needs_whole_batches(probe)
    if isinstance(probe.task, ReducedLoss):
        probe.task.use(find_usage(probe, probe.task))
        original.spec.loss_usage = probe.task.usage.to_plain()
    if not isinstance(probe.task, CrossEntropy | Regression):
        drop_needless_cast("targets", _train_and_validate)
    apply_casts()
    refuse_copying(probe)


def _casts_to_the_models_type(probe: Probe) -> Casts:
    batch, dtype = probe.batch(), float_type(probe.model)
    wanted = {"inputs": dtype, "targets": torch.promote_types(dtype, torch.float32)}
    return {role: kind for role, kind in wanted.items() if _has_other(getattr(batch, role), kind)}


def _choose_arguments(probe: Probe, casts: Casts) -> None:
    """A signature can't tell whether `forward(batch)` wants a dict or its only value."""
    batch = probe.batch()

    def works(way: str | None) -> bool:
        tried = replace(batch, inputs=as_arguments(batch.inputs, way))
        return any(_succeeds(probe, Probe.outputs, _cast(tried, some)) for some in ({}, casts))

    if isinstance(batch.inputs, torch.Tensor) or works(None):
        return
    way = probe.data.spec.encoding["inputs_as"] = next(filter(works, ("one", "several")), None)
    for examples in probe.data.splits.values():
        if isinstance(examples, DatasetExamples):
            examples.inputs_as = way


def _train_and_validate(probe: Probe, batch: Batch) -> None:
    weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
    with ExitStack() as hooks:
        for weight in weights:  # all gradients together would be as large as the model
            hooks.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
        for _ in probe.each_phase():
            probe.mean_loss(batch.clone()).backward(inputs=weights)
    if "val" in probe.data.splits:
        with probe.sandbox(training=False):
            probe.mean_loss(batch.clone())
            probe.task.metrics(probe.outputs(batch), batch)


def _drop_gradient(weight: torch.Tensor) -> None:
    weight.grad = None


def _succeeds(probe: Probe, attempt: Callable[[Probe, Batch], object], batch: Batch) -> bool:
    try:
        with probe.sandbox(training=True):
            attempt(probe, batch)
    except Exception:
        return False
    return True


def _cast(batch: Batch, casts: Casts) -> Batch:
    batch = batch.clone()
    for role, kind in casts.items():
        setattr(batch, role, cast_floats(getattr(batch, role), kind))
    return batch


def _has_other(value: object, dtype: torch.dtype) -> bool:
    return any(t.is_floating_point() and t.dtype != dtype for t in tensors_in(value))
