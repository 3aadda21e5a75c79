"""Losses and metrics that would change with the way in which batches are split."""

import math
from collections.abc import Callable, Iterator

import torch

from truestep.adapters.pieces import Pieces, cut_pieces, has_own_collate
from truestep.adapters.probe import Probe
from truestep.doctor.findings import Finding
from truestep.doctor.task_checks import compared_loss_is_a_sum
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.tasks.regression import Regression

MARGIN = 30  # over the usual rounding, before a difference is worth a warning
DRAWS = 3  # of a loss that is random, or of weights under which a metric may happen to be 0


def loss_adds_up(probe: Probe) -> Iterator[Finding]:
    """A batch's loss must be the sum of its parts', or micro-batches and ranks change it."""
    task = probe.task
    is_built_in = isinstance(task, CrossEntropy | Regression)
    if task.compares_examples:
        yield from compared_loss_is_a_sum(probe)
    elif not is_built_in or (probe.splits_batches and has_own_collate(probe)):
        with probe.sandbox(training=False):
            probe.shake_weights()
            # On one pass a loss may well depend on the padding: it is that of the whole batch.
            pieces = cut_pieces(probe, same_padding=not probe.splits_batches)
            findings: dict[str, Finding] = {}
            for moment in probe.moments:
                probe.moment = moment
                for term in probe.each_loss(pieces.whole.clone()):
                    findings |= {f.place: f for f in _term_adds_up(probe, pieces, term)}
        yield from findings.values()


def _term_adds_up(probe: Probe, pieces: Pieces, term: str | None) -> Iterator[Finding]:
    def summed(batch: Batch) -> float:
        return float(probe.each_loss(batch).get(term, 0.0))

    is_random = pieces.is_random(summed)
    draws = [pieces.measure(summed) for _ in range(DRAWS if is_random else 1)]
    count = len(pieces.parts)
    whole = sum(whole for whole, _ in draws) / len(draws)
    parts = sum(sum(parts) for _, parts in draws) / len(draws)
    if count < 2 or not math.isfinite(whole + parts):
        return
    values = [value for _, parts in draws for value in parts]
    size = sum(map(abs, values)) / len(draws)
    if abs(whole - parts) <= min(MARGIN * probe.rounding(), 0.05) * size + 1e-7:
        return
    place = probe.place_of_loss(term)
    evidence = f"It gives {whole:.5g} for {count} examples, but {parts:.5g} for them one by one"
    is_users_task = not isinstance(probe.task, CrossEntropy | Regression | ReducedLoss)
    if is_users_task and _is_a_mean(whole, values, parts, is_random):
        fix = 'Return the sum (reduction="sum"), and what to divide it by from weight().'
        if term:
            fix = f"{fix} Multiply a penalty on the weights by that too."
        yield Finding("fatal", place, f"{evidence}: it is a mean.", fix)
    elif not is_random:
        fix = (
            "If it is a mean over some of the values, give their count in a Task's weight(). "
            "If it compares examples, set compares_examples = True in a Task. "
            "If it counts padding or adds several means, fix the parts with trainer.virtual_ranks."
        )
        yield Finding("warning", place, f"{evidence}, so it depends on the layout.", fix)


def _is_a_mean(whole: float, values: list[float], total: float, is_random: bool) -> bool:
    slack = 1e-4 * abs(whole)
    is_among_them = min(values) - slack <= whole <= max(values) + slack
    if is_random:  # then only a clear gap tells
        return is_among_them and min(values) > 0 and whole < 0.3 * total
    return is_among_them


def metrics_are_means(probe: Probe) -> Iterator[Finding]:
    """One number for a batch is taken as the mean over its examples, which an F1 score is not."""
    if probe.task.compares_examples:  # its batches are the same on any layout
        return
    with probe.sandbox(training=False):
        batch = probe.batch()
        metrics = probe.task.metrics(probe.outputs(batch), batch)
        names = [name for name, value in metrics.items() if torch.as_tensor(value).ndim == 0]
        pieces = cut_pieces(probe) if names else None
        for _ in range(DRAWS):
            for name in list(names):
                if pieces and not _is_mean_over_examples(pieces, _metric(probe, name)):
                    names.remove(name)
                    yield Finding(
                        "warning",
                        f"the metric {name}",
                        "It is one number for a batch, and not a mean over examples, "
                        "so its value changes with trainer.eval_batch_size.",
                        "Return a value for each example or token, whose exact mean is logged, "
                        "or compute it over the whole split with the task's collect and score.",
                    )
            probe.shake_weights()


def _metric(probe: Probe, name: str) -> Callable[[Batch], float]:
    return lambda batch: float(probe.task.metrics(probe.outputs(batch), batch)[name])


def _is_mean_over_examples(pieces: Pieces, value_of: Callable[[Batch], float]) -> bool:
    if pieces.is_random(value_of):
        return True
    whole, parts = pieces.measure(value_of)
    return math.isclose(whole, sum(parts) / len(parts), rel_tol=1e-3, abs_tol=1e-5)
