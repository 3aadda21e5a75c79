"""Replaying an update that wasn't finite, to find where, on which examples, and why."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.contracts import Batch
from truestep.diagnose.trace import Call, Trace, tracing
from truestep.engine.loop import Trainer
from truestep.engine.precision import Precision
from truestep.engine.rewind import NotFinite
from truestep.errors import Diverged, listed
from truestep.tensors import all_finite, tensors_in

HUGE = 1e4  # no weight or standardised input of a healthy run comes near it


@dataclass
class Seen:
    """Per row of a tensor, whether its value and its gradient were not finite."""

    value: Tensor
    gradient: Tensor | None = None


def _bad_rows(tensor: Tensor) -> Tensor:
    flags = ~tensor.detach().isfinite()
    return flags.flatten(1).any(1) if flags.ndim > 1 else flags.reshape(-1)


def _watch(tensor: Tensor) -> Seen:
    seen = Seen(_bad_rows(tensor))
    if tensor.requires_grad and not tensor.is_leaf:
        tensor.register_hook(lambda gradient: setattr(seen, "gradient", _bad_rows(gradient)))
    return seen


def _bad(part: object, field: str) -> Tensor | None:
    if isinstance(part, Seen):
        rows = getattr(part, field)
        return rows if rows is not None and rows.any() else None
    items = (
        part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
    )
    return next((rows for item in items if (rows := _bad(item, field)) is not None), None)


def explain(trainer: Trainer, failure: Diverged, locate: Callable[[str, int], str]) -> str:
    """Collective: all ranks replay, and the first that has something to tell is heard."""
    if not isinstance(failure, NotFinite):
        return str(failure)
    trainer.model.wrapped = trainer.model.eager  # a compiled graph would pass the hooks by
    was_fp16 = trainer.precision.name == "fp16"
    if was_fp16:  # unscaled, or an overflow of the scale's making would hide the real one
        trainer.precision = Precision("fp16", trainer.model.ranks.device, initial_scale=1.0)
    trainer.rewind.restore()
    with tracing(trainer.model.bare, _watch) as trace:
        loss = trainer.model.measure(trainer.backward(failure.micro_batches))[0]
    where = _where(trace, failure.micro_batches, math.isfinite(loss), locate)
    if where is None and math.isfinite(loss):  # a weight's own gradient, or only their norm
        gradients = {n: p.grad for n, p in trainer.model.trainable.items() if p.grad is not None}
        sizes = {
            n: float(_locally(g).abs().nan_to_num(math.inf, math.inf).sum())
            for n, g in gradients.items()
        }
        where = f"The gradient is largest in {max(reversed(sizes), key=sizes.__getitem__)}."

    is_fine_in_fp32 = False
    if was_fp16:
        trainer.rewind.restore()
        trainer.precision = Precision("fp32")
        loss_and_norm = trainer.model.measure(trainer.backward(failure.micro_batches))
        is_fine_in_fp32 = all(map(math.isfinite, loss_and_norm))
    weights = [
        trainer.model.whole(weight).abs().max() for weight in trainer.model.trainable.values()
    ]
    ranks = trainer.model.ranks
    wheres, data_causes = zip(
        *ranks.gather((where, _bad_data(failure.micro_batches, locate))), strict=True
    )
    cause = next(filter(None, data_causes), None) or _other_cause(
        trainer, float(torch.stack(weights).max()), is_fine_in_fp32
    )
    return " ".join(filter(None, [str(failure), next(filter(None, wheres), None), cause]))


def _locally(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _where(
    trace: Trace, batches: list[Batch], loss_is_finite: bool, locate: Callable[[str, int], str]
) -> str | None:
    calls: list[tuple[Call, Batch]] = []
    remaining = iter(batches)
    batch = next(remaining)
    for call in trace.calls:
        calls.append((call, batch))
        if not call.name:  # the model itself has returned, so the next micro-batch follows
            batch = next(remaining, batch)

    def told(what: str, call: Call, rows: Tensor | None, batch: Batch) -> str:
        involved = (
            batch.ids[rows.cpu()].tolist() if rows is not None and len(rows) == len(batch) else []
        )
        if len(involved) in (0, len(batch)) and len(batch) > 1:
            return f"{what} {call.place}{', for every example' * bool(involved)}."
        places = [locate("train", example) for example in involved[:3]] + involved[3:]
        return f"{what} {call.place}, for {listed(places, 3)}."

    if not loss_is_finite:
        for call, batch in calls:
            made_here = _bad(call.inputs, "value") is None or not all_finite(batch.inputs)
            if (rows := _bad(call.outputs, "value")) is not None and made_here:
                return told("The first output that went bad is that of", call, rows, batch)
        return None
    # In backward the last call comes first, but a module still comes after those inside it.
    suspects = [
        (call, batch)
        for call, batch in calls
        if _bad(call.outputs, "gradient") is None
        and any(
            _bad(c.outputs, "gradient") is not None or _bad(c.inputs, "gradient") is not None
            for c, _ in calls
            if c.name.startswith(call.name)
        )
    ]
    innermost = [
        (c, b)
        for c, b in suspects
        if not any(
            o.name.startswith(f"{c.name}.".lstrip(".")) and o.name != c.name for o, _ in suspects
        )
    ]
    if not innermost:
        return None
    call, batch = innermost[-1]
    found = (_bad((c.inputs, c.outputs), "gradient") for c, b in reversed(calls) if b is batch)
    return told(
        "The gradient first went bad in",
        call,
        next((r for r in found if r is not None), None),
        batch,
    )


def _bad_data(batches: list[Batch], locate: Callable[[str, int], str]) -> str | None:
    for batch in batches:
        for tensor in tensors_in((batch.inputs, batch.targets)):
            if tensor.is_floating_point() and tensor.shape[:1] == (len(batch),) and tensor.numel():
                sizes = tensor.reshape(len(batch), -1).abs().amax(1).nan_to_num(math.inf, math.inf)
                if (worst := float(sizes.max())) > HUGE * max(
                    1.0, float(sizes.median())
                ) or math.isinf(worst):
                    what = "that is not finite" if math.isinf(worst) else f"as large as {worst:.3g}"
                    place = locate("train", int(batch.ids[int(sizes.argmax())]))
                    return f"The likely cause is the data: {place} holds a value {what}."
    return None


def _other_cause(trainer: Trainer, largest_weight: float, is_fine_in_fp32: bool) -> str:
    has_updated = trainer.history.step > 0
    if has_updated and (trainer.guard.updates_above or not largest_weight < HUGE):
        return (
            "The likely cause is too high a learning rate: the weights have grown to "
            f"{largest_weight:.3g}. "
            "Lower optimizer.lr or trainer.clip_norm."
        )
    if is_fine_in_fp32:
        return "The likely cause is fp16: in fp32 this update is finite. Use precision=bf16."
    return (
        "Data and weights look sound, so the likely cause is an operation in the model or the "
        "loss, such as a log, a root or a division of zero."
    )
