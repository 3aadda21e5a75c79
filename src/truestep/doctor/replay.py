"""Replaying an update that wasn't finite, to find where, on which examples, and why."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.adapters.trace import Call, tracing
from truestep.engine.history import Outcome
from truestep.engine.loop import Trainer
from truestep.engine.phases import NotFinite
from truestep.engine.precision import Precision
from truestep.errors import Diverged, listed_apart, reason_for
from truestep.task import Batch
from truestep.utils.modules import replace_method
from truestep.utils.tensors import all_finite, tensors_in

HUGE = 1e4  # no weight or standardised input of a healthy run comes near it
Locate = Callable[[str, int], str]  # where a split's example is, in the user's terms


@dataclass
class BadRows:
    """Per row of a tensor, whether its value and its gradient were not finite."""

    value: Tensor
    gradient: Tensor | None = None


def _not_finite(tensor: Tensor) -> Tensor:
    flags = ~tensor.detach().isfinite()
    return flags.flatten(1).any(1) if flags.ndim > 1 else flags.reshape(-1)


def _watch(tensor: Tensor) -> BadRows:
    """Record which rows of a tensor, and later of its gradient, are not finite."""
    rows = BadRows(_not_finite(tensor))
    if tensor.requires_grad and not tensor.is_leaf:
        tensor.register_hook(lambda gradient: setattr(rows, "gradient", _not_finite(gradient)))
    return rows


def _first_bad(records: list[BadRows], field: Literal["value", "gradient"]) -> Tensor | None:
    """Return the bad rows of the first tensor that has any."""
    flags = (getattr(record, field) for record in records)
    return next((rows for rows in flags if rows is not None and rows.any()), None)


def explain(trainer: Trainer, failure: Diverged, locate: Locate) -> str:
    """Describe a divergence, with its likely cause. Every rank must call this."""
    if not isinstance(failure, NotFinite):
        return str(failure)
    try:
        with torch.compiler.set_stance("force_eager"):  # a compiled graph would skip the hooks
            return _replay_and_explain(trainer, failure, locate)
    except Exception as error:
        return f"{failure} The update can't be replayed to find out why ({reason_for(error)})."


def _redo(trainer: Trainer, failure: NotFinite) -> Outcome:
    """Compute the failed update's gradient again, without a step."""
    trainer.rewind.restore()
    try:
        return trainer.optimize(failure.phase, step=False)
    except NotFinite as again:
        return again.outcome


def _replay_and_explain(trainer: Trainer, failure: NotFinite, locate: Locate) -> str:
    was_fp16 = trainer.precision.name == "fp16"
    if was_fp16:  # without loss scaling, whose own overflow would hide the real one
        trainer.precision = Precision("fp16", trainer.model.ranks.device, initial_scale=1.0)
    by_batch: list[tuple[list[Call], Batch]] = []
    forward = trainer.task.forward

    def traced_forward(model: nn.Module, batch: Batch) -> Any:
        trace.calls = []  # each micro-batch has its own
        by_batch.append((trace.calls, batch))
        return forward(model, batch)

    with tracing(trainer.model.module, _watch) as trace, ExitStack() as undo:
        replace_method(trainer.task, "forward", traced_forward, undo)
        loss = _redo(trainer, failure).loss
    calls = [(call, batch) for own, batch in by_batch for call in own]
    if math.isfinite(loss):
        where: str | None = _first_bad_gradient(calls, locate) or _largest_gradient(trainer)
    else:
        where = _first_bad_output(calls, locate)

    is_fine_in_fp32 = False
    if was_fp16:
        trainer.precision = Precision("fp32")
        is_fine_in_fp32 = _redo(trainer, failure).is_finite()
    parts = map(trainer.model.own_part, trainer.model.trainable.values())
    own_largest = [float(part.abs().max()) for part in parts if part.numel()]
    in_data = _bad_data(trainer.loader.take().micro_batches, locate)
    by_rank = trainer.model.ranks.gather((where, in_data, own_largest))
    places, causes, sizes = zip(*by_rank, strict=True)
    largest_weight = float(torch.tensor(list(chain(*sizes)), dtype=torch.float64).max())
    where = next(filter(None, places), None)
    cause = next(
        filter(None, causes), _cause_outside_the_data(trainer, largest_weight, is_fine_in_fp32)
    )
    return " ".join(filter(None, [str(failure), where, cause]))


def _first_bad_output(calls: list[tuple[Call, Batch]], locate: Locate) -> str | None:
    """Name the first module that made a value that is not finite."""
    for call, batch in calls:
        if (rows := _first_bad(call.outputs, "value")) is None:
            continue
        has_finite_inputs = _first_bad(call.inputs, "value") is None
        if has_finite_inputs or not all_finite((batch.inputs, batch.targets)):
            examples = _for_examples(rows, batch, locate)
            return f"The first output that went bad is that of {call.place}{examples}."
    return None


def _first_bad_gradient(calls: list[tuple[Call, Batch]], locate: Locate) -> str | None:
    """Name the innermost module that got a finite gradient and has a bad one inside it."""
    bad = {c.name for c, _ in calls if _first_bad(c.inputs + c.outputs, "gradient") is not None}
    sound = [(c, batch) for c, batch in calls if _first_bad(c.outputs, "gradient") is None]
    suspects = [(c, batch) for c, batch in sound if any(_is_in(name, c.name) for name in bad)]
    for call, batch in reversed(suspects):  # in backward the last call comes first
        if not any(_is_in(c.name, call.name) and c.name != call.name for c, _ in suspects):
            own = [c for c, b in reversed(calls) if b is batch]
            records = [record for c in own for record in c.inputs + c.outputs]
            examples = _for_examples(_first_bad(records, "gradient"), batch, locate)
            return f"The gradient first went bad in {call.place}{examples}."
    return None


def _is_in(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _for_examples(rows: Tensor | None, batch: Batch, locate: Locate) -> str:
    """Name the examples of the bad rows, as the end of a sentence."""
    if rows is None or len(rows) != len(batch):
        return ""
    if rows.all() and len(batch) > 1:
        return ", for every example"
    involved = batch.ids[rows.cpu()].tolist()
    places = [locate("train", example) for example in involved[:3]] + involved[3:]
    return f", for {listed_apart(places, 3)}"


def _largest_gradient(trainer: Trainer) -> str:
    """Name the weight with the largest gradient, where no activation's gradient is bad."""
    sizes = {}
    for name, weight in trainer.model.trainable.items():
        if weight.grad is not None:
            own = trainer.model.own_part(weight.grad)
            sizes[name] = float(own.abs().nan_to_num(math.inf, math.inf).sum())
    return f"The gradient is largest in {max(reversed(sizes), key=sizes.__getitem__)}."


def _bad_data(batches: list[Batch], locate: Locate) -> str | None:
    """Name an example with a huge or infinite value."""
    for batch in batches:
        for tensor in tensors_in((batch.inputs, batch.targets)):
            if tensor.is_floating_point() and tensor.shape[:1] == (len(batch),) and tensor.numel():
                sizes = tensor.reshape(len(batch), -1).abs().amax(1).nan_to_num(math.inf, math.inf)
                worst, typical = float(sizes.max()), float(sizes.median())
                if math.isinf(worst) or worst > HUGE * max(1.0, typical):
                    what = "that is not finite" if math.isinf(worst) else f"as large as {worst:.3g}"
                    place = locate("train", int(batch.ids[int(sizes.argmax())]))
                    return f"The likely cause is the data: {place} holds a value {what}."
    return None


def _cause_outside_the_data(trainer: Trainer, largest_weight: float, is_fine_in_fp32: bool) -> str:
    has_updated = trainer.history.step > 0
    if has_updated and (trainer.guard.updates_above or not largest_weight < HUGE):
        return (
            "The likely cause is too high a learning rate: "
            f"the weights have grown to {largest_weight:.3g}. "
            "Lower optimizer.lr or trainer.clip_norm."
        )
    if is_fine_in_fp32:
        return "The likely cause is fp16: in fp32 this update is finite. Use precision=bf16."
    return (
        "Data and weights look sound, "
        "so the likely cause is an operation in the model or the loss, "
        "such as a log, a root or a division of zero."
    )
