"""Checks of the backward pass."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from truestep.adapters.probe import Probe
from truestep.adapters.trace import tracing
from truestep.doctor.findings import Finding, Severity, modules_of
from truestep.errors import UsageError, first_line, listed
from truestep.models.recompute import checkpoint_activations
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.tensors import graph_nodes, widened

MOST_BATCHES = 32  # for an expert that few examples reach, or a layer that is often dropped
REENTRANT = (
    "DistributedDataParallel can't see into a reentrant activation checkpoint. "
    "Call torch.utils.checkpoint.checkpoint with use_reentrant=False."
)


def every_parameter_is_reached(probe: Probe) -> Iterator[Finding]:
    """Find trainable parameters that get no gradient, and backward passes that can't work."""
    known = dict(probe.model.named_parameters())
    trainable = {name: weight for name, weight in known.items() if weight.requires_grad}
    with probe.sandbox(training=True):
        called: set[str] = set()
        reached: set[str] = set()
        trials = ((batch, moment) for batch in _varied_batches(probe) for moment in probe.moments)
        for batch, moment in trials:
            with tracing(probe.model, lambda tensor: None) as trace:
                loss = probe.at(moment).mean_loss(batch.clone())
            if late := [name for name, _ in probe.model.named_parameters() if name not in known]:
                evidence = (
                    "It is made in forward, too late for the optimizer, and would never train."
                )
                yield Finding(
                    "fatal", listed(late), evidence, "Make it in __init__, or use nn.Lazy…."
                )
                return
            called |= {call.name for call in trace.calls}
            nodes = {node.name() for node in graph_nodes(loss)} if probe.setup.uses_ddp else ()
            if "CheckpointFunctionBackward" in nodes:
                raise UsageError(REENTRANT)
            try:
                probe.model.zero_grad()
                if loss.requires_grad:
                    loss.backward()
            except RuntimeError as error:
                if "inplace operation" not in str(error):  # autograd has no type for it
                    raise
                yield _in_place_culprit(probe.at(moment), batch)
                return
            moment.phase.drop_other_gradients()
            gradients = {name: p.grad for name, p in trainable.items() if p.grad is not None}
            if sparse := [name for name, gradient in gradients.items() if gradient.is_sparse]:
                evidence = "Its gradient is sparse."
                yield Finding("fatal", modules_of(sparse), evidence, "Set sparse=False.")
                return
            reached |= gradients.keys()
            unreached = [n for n, p in trainable.items() if n not in reached and p.requires_grad]
            if not unreached:
                break
    # The slope of an output, such as a force, doesn't depend on the last bias.
    unreached = [name for name in unreached if not _is_bias_of_used_weight(name, reached)]
    phases = {moment.phase for moment in probe.moments}
    if left_out := [n for n in unreached if all(trainable[n] in set(p.others) for p in phases)]:
        evidence = "None of the task's phases names it, in the first updates or in the last."
        fix = "Add it to a phase, or name it in model.freeze."
        yield Finding("fault", modules_of(left_out), evidence, fix)
        unreached = [name for name in unreached if name not in left_out]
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


def _is_bias_of_used_weight(name: str, reached: set[str]) -> bool:
    return name.endswith("bias") and name.removesuffix("bias") + "weight" in reached


def _varied_batches(probe: Probe) -> Iterator[Batch]:
    """Yield small batches from all over the training split, each with other examples."""
    size = min(probe.setup.most_at_once, probe.setup.largest_micro_batch)
    ids = probe.spread_ids(MOST_BATCHES * size)
    count = math.ceil(len(ids) / size)
    for number in range(count):
        yield probe.fetch(ids[number::count])


def _in_place_culprit(probe: Probe, batch: Batch) -> Finding:
    """Find the module that overwrites a tensor that autograd has saved."""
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
        tracing(probe.model, lambda tensor: None) as trace,
        torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
        suppress(RuntimeError),
    ):
        trace.on_boundary = look
        probe.mean_loss(batch)
        look()
    place, owner = culprits[0] if culprits else ("the model", "an earlier operation")
    return Finding(
        "fatal",
        place,
        f"An in-place operation here overwrites a tensor that {owner} saved for backward.",
        "Write x = x + y for x += y, and inplace=False for activations.",
    )


def refuse_unsound_recomputation(probe: Probe) -> None:
    """Raise if activation checkpointing changes the gradients, as a block with a cache does."""

    def gradients(*, recomputed: bool) -> list[Tensor]:
        with probe.sandbox(training=True), ExitStack() as undo:
            if recomputed:
                checkpoint_activations(probe.model, undo)
            randomness.seed_all(0, probe.device)
            for in_phase in probe.each_phase():
                in_phase.mean_loss(probe.batch(2)).backward()
            return [widened(p.grad.norm()) for p in probe.model.parameters() if p.grad is not None]

    try:
        plain = torch.stack(gradients(recomputed=False))
    except Exception:  # too large without it, or training will say why
        return
    try:
        recomputed = torch.stack(gradients(recomputed=True))
        if recomputed.allclose(plain, rtol=1e-3, atol=1e-4 * float(plain.max()), equal_nan=True):
            return
        problem = "its gradients change"
    except Exception as error:
        problem = first_line(error)
    raise UsageError(
        f"trainer.activation_checkpointing doesn't work with this model ({problem}). It runs each "
        "block twice, so a block must not change its arguments or attributes, as a cache does."
    )
