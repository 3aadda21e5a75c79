"""Checks of the backward pass."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from truestep.contracts import Batch
from truestep.diagnose.model_checks import modules_of
from truestep.diagnose.probe import PROBE_SIZE, Finding, Probe, Severity
from truestep.diagnose.trace import tracing


def every_parameter_is_reached(probe: Probe, examples: int = PROBE_SIZE) -> Iterator[Finding]:
    with probe.copied(training=True) as clone:
        called = set()
        for batch in clone.batches(min(examples, 4 * clone.largest_pass)):
            with tracing(clone.model, lambda tensor: None) as trace:
                loss = clone.mean_loss(batch)
            called |= {call.name for call in trace.calls}
            try:
                if loss.requires_grad:
                    loss.backward()
            except RuntimeError as error:
                if "inplace operation" not in str(error):
                    raise
                yield _in_place_culprit(clone, batch)
                return
        trainable = {n: p for n, p in clone.model.named_parameters() if p.requires_grad}
        unreached = [name for name, parameter in trainable.items() if parameter.grad is None]
        sparse = [name for name, p in trainable.items() if p.grad is not None and p.grad.is_sparse]
    if sparse:
        yield Finding("fatal", modules_of(sparse), "Its gradient is sparse.", "Set sparse=False.")
    uncalled = [name for name in unreached if name.rpartition(".")[0] not in called]
    detached = [name for name in unreached if name not in uncalled]
    severity: Severity = "fatal" if len(unreached) == len(trainable) else "fault"
    if detached:
        yield Finding(
            severity,
            modules_of(detached),
            "It gets no gradient although it runs: its result is unused or detached from the loss.",
            "Look after it for .detach(), .data, .item(), no_grad or a new tensor. "
            "If it should not learn, name it in model.freeze.",
        )
    if uncalled:
        yield Finding(
            severity,
            modules_of(uncalled),
            "It is never called, so it gets no gradient.",
            "Use it in forward, remove it, or name it in model.freeze.",
        )


def _in_place_culprit(clone: Probe, batch: Batch) -> Finding:
    """Watch the version of each tensor that autograd saves, and see in which module one moves."""
    saved: list[tuple[Tensor, int, str]] = []
    culprits: list[tuple[str, str]] = []

    def here() -> str:
        return trace.running[-1].place if trace.running else "the task's loss"

    def save(tensor: Tensor) -> Tensor:
        saved.append((tensor.detach(), tensor._version, here()))  # detach shares the version
        return saved[-1][0]

    def look() -> None:
        if not culprits:
            culprits.extend((here(), owner) for t, version, owner in saved if t._version != version)

    with (
        tracing(clone.model, lambda tensor: None) as trace,
        torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
        suppress(RuntimeError),
    ):
        trace.on_boundary = look
        clone.mean_loss(batch)
        look()
    place, owner = culprits[0] if culprits else ("the model", "an earlier operation")
    return Finding(
        "fatal",
        place,
        f"An in-place operation here overwrites a tensor that {owner} saved for backward.",
        "Write x = x + y for x += y, and inplace=False for activations.",
    )
