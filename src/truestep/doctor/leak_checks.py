"""Checks that a model doesn't get to see the targets that it is scored on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from truestep.adapters.probe import TYPICAL_SIZE, Probe
from truestep.doctor.findings import Finding
from truestep.doctor.model_checks import source_of_dependence
from truestep.errors import UsageError
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.reduced_loss import ModelLoss
from truestep.tasks.user_loss import LossFunction
from truestep.utils.calling import arguments_for
from truestep.utils.tensors import main_output, map_tensors, tensors_in

FEWEST_LABELS = 8  # to tell a relation from chance


def _tokens_of(batch: Batch) -> Tensor | None:
    """Return the first input, if that is a row of token ids for each example."""
    tokens = batch.inputs.get("input_ids") if isinstance(batch.inputs, Mapping) else None
    tokens = next(tensors_in(batch.inputs if tokens is None else tokens), None)
    if tokens is None or tokens.is_floating_point() or tokens.is_complex() or tokens.ndim != 2:
        return None
    return tokens


def label_shift(batch: Batch, ignore_index: int = -1) -> int | None:
    """Return 1 if the labels are the next tokens, 0 if they are the tokens, and else None."""
    tokens, labels = _tokens_of(batch), batch.targets
    if tokens is None or not isinstance(labels, Tensor) or labels.shape != tokens.shape:
        return None
    for shift in (1, 0):
        compared = labels[:, : labels.shape[1] - shift]
        counted = (compared >= 0) & (compared != ignore_index)
        if counted.sum() >= FEWEST_LABELS and (compared == tokens[:, shift:])[counted].all():
            return shift
    return None


def _typical_batch(probe: Probe) -> tuple[Batch, int | None]:
    """Return a sample of the training split, and the shift of its labels."""
    batch = probe.fetch(probe.spread_ids(TYPICAL_SIZE))
    return batch, label_shift(batch, getattr(probe.task, "ignore_index", -1))


def refuse_copying(probe: Probe) -> None:
    """Raise if labels are shifted both by the data and by the model, or by neither."""
    task = probe.task
    if _tokens_of(probe.batch(2)) is None:
        return
    _, shift = _typical_batch(probe)
    if isinstance(task, ModelLoss) and task.usage.divisor.is_shifted and shift == 1:
        raise UsageError(
            "The targets are already the next tokens, and the model shifts its labels again. "
            "Use task=language_model, or give labels that equal the inputs."
        )
    scores_in_place = isinstance(task, CrossEntropy) or (
        isinstance(task, LossFunction) and isinstance(task.function, torch.nn.CrossEntropyLoss)
    )
    is_generator = hasattr(probe.model, "generation_config")  # as in Hugging Face's models
    is_for_next_tokens = isinstance(task, LanguageModel) or (scores_in_place and is_generator)
    if shift == 0 and is_for_next_tokens:
        raise UsageError(
            "The targets are the inputs, position by position, so the model would learn to copy. "
            "A Hugging Face model shifts such labels itself: use task=model_loss. "
            "For another, make each target the next token."
        )


def targets_are_not_inputs(probe: Probe) -> Iterator[Finding]:
    """Find labels among the inputs. A first input that is its own target is an autoencoder's."""
    if not isinstance(probe.task, CrossEntropy | LossFunction):
        return
    batch, shift = _typical_batch(probe)
    if not isinstance(targets := batch.targets, Tensor):
        return
    loss_shifts = isinstance(probe.task, LossFunction) and probe.task.usage.divisor.is_shifted
    if shift == 0 and not loss_shifts and _is_causal_with_context(probe):
        evidence = "They are the input ids at the same positions, which this causal model can copy."
        fix = "Make each target the next token, or use task=model_loss if the model shifts them."
        yield Finding("fault", "the targets", evidence, fix, "target_leak")
    if targets.is_floating_point() or targets.numel() < FEWEST_LABELS or len(targets.unique()) < 2:
        return
    args, kwargs = arguments_for(probe.model, batch.inputs)
    named = {f"{index + 1}": value for index, value in enumerate(args)} | kwargs
    for name, value in list(named.items())[1:]:
        is_alike = isinstance(value, Tensor) and value.shape == targets.shape
        if is_alike and value.equal(targets.to(value.dtype)) and _is_used(probe, batch, value):
            evidence = "It equals the targets, and the model uses it in evaluation."
            fix = "Leave it out of the items or, for a decoder, shift it by one."
            yield Finding("fault", f"the input {name}", evidence, fix, "target_leak")


def _with_input(batch: Batch, old: Tensor, new: Tensor) -> Batch:
    """Return the batch with one input tensor replaced."""
    return replace(batch, inputs=map_tensors(batch.inputs, lambda t: new if t is old else t))


def _with_other_tokens(batch: Batch, tokens: Tensor, positions: slice) -> Batch:
    """Return the batch with every token at these positions changed."""
    changed = tokens.clone()
    changed[:, positions] = tokens.min().where(tokens[:, positions] == tokens.max(), tokens.max())
    return _with_input(batch, tokens, changed)


def _is_used(probe: Probe, batch: Batch, tensor: Tensor) -> bool:
    """Return whether the outputs depend on this input tensor."""
    with probe.sandbox(training=False):
        changed = _with_input(batch, tensor, tensor.flatten().roll(1).view_as(tensor))
        first, second = (main_output(probe.outputs(one)) for one in (batch, changed))
    return not first.equal(second)


def _is_causal_with_context(probe: Probe) -> bool:
    """Return whether outputs depend on earlier tokens and not on later ones."""
    batch = probe.batch(2)
    tokens = _tokens_of(batch)
    assert tokens is not None
    half = tokens.shape[1] // 2
    early, late = (_with_other_tokens(batch, tokens, s) for s in (slice(half), slice(half, None)))
    with probe.sandbox(training=False):
        probe.perturb_weights()
        outputs = [main_output(probe.outputs(one)) for one in (batch, early, late)]
    if outputs[0].shape[:2] != tokens.shape:
        outputs = [output.transpose(1, 2) for output in outputs]
    sees_later = not torch.allclose(outputs[0][:, :half], outputs[2][:, :half], atol=1e-5)
    return not sees_later and not torch.allclose(outputs[0][:, half:], outputs[1][:, half:])


def no_look_ahead(probe: Probe) -> Iterator[Finding]:
    """Find a module in which a language model's output depends on later tokens."""
    batch = probe.batch(2)  # all its activations are kept, twice
    tokens, task = _tokens_of(batch), probe.task
    if tokens is None or tokens.shape[1] < 2:
        return
    is_shifted = isinstance(task, ModelLoss) and task.usage.divisor.is_shifted
    is_on_text = isinstance(task, LanguageModel) and probe.data.spec.kind == "text"
    if not (is_on_text or is_shifted or label_shift(batch) == 1):
        return
    half = tokens.shape[1] // 2
    other = _with_other_tokens(batch, tokens, slice(half, None))

    def earlier(tensor: Tensor) -> Tensor | None:
        is_per_token = tensor.shape[:2] == tokens.shape and tensor.ndim < 4  # unlike cached keys
        return tensor[:, :half] if is_per_token else None

    if place := source_of_dependence(probe, batch, other, earlier):
        yield Finding(
            "fault",
            place,
            "Outputs depend on later tokens, and here first, so the model can read its target.",
            "Give attention a causal mask (is_causal=True).",
            "target_leak",
        )


def loss_is_not_too_good(probe: Probe) -> Iterator[Finding]:
    """Find a trained language model that beats the entropy of random tokens, so it cheats."""
    split = "val" if "val" in probe.data.splits else "train"
    batch, ignored = probe.batch(TYPICAL_SIZE, split), getattr(probe.task, "ignore_index", -1)
    shift, tokens = label_shift(batch, ignored), _tokens_of(batch)
    if shift is None or tokens is None or tokens.shape[1] < 4:
        return
    if shift == 0 and not _is_causal_with_context(probe):
        return
    counted = (batch.targets >= 0) & (batch.targets != ignored)
    with probe.sandbox(training=False):
        pool = batch.targets[counted]
        drawn = pool[torch.randint(len(pool), (len(batch), tokens.shape[1] + shift))]
        shuffled = _with_input(batch, tokens, drawn[:, : tokens.shape[1]].to(tokens.dtype))
        shuffled.targets = drawn[:, shift:].where(counted, batch.targets)
        loss, real = probe.mean_loss(shuffled).item(), probe.mean_loss(batch).item()
    entropy = float(torch.special.entr(pool.unique(return_counts=True)[1] / len(pool)).sum())
    if 0 <= loss < entropy / 2 and real < entropy / 2 and entropy > math.log(2):
        yield Finding(
            "fault",
            "the validation loss",
            f"It is too good for the data: on random tokens the model gets {loss:.2g}, "
            f"where nothing honest gets below {entropy:.2g}. So it reads its targets.",
            "Check that labels are shifted once, and that attention has a causal mask.",
            "target_leak",
        )
