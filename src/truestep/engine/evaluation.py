"""Scoring a split so that every example, or token, counts once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.loader import Loader, LocalBatch
from truestep.distributed.replica import Replica
from truestep.engine.averaging import Ema, ScheduleFree
from truestep.engine.gradient_cache import JoinedOutputs
from truestep.engine.loss_terms import named_terms
from truestep.engine.running_state import VirtualRanks
from truestep.errors import Diverged, UsageError
from truestep.task import SPARE, SUMMED, Batch, Progress, Task
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.signals import StopRequest
from truestep.utils.tensors import map_tensors, precise_sum

Average = Ema | ScheduleFree  # weights that are evaluated in place of the trained ones
SPARE_VALUES, SPARE_VALUES_PER_EXAMPLE = 2**23, 128  # either many may be kept of a split


@dataclass
class Scores:
    metrics: dict[str, float]
    details: Mapping[str, Any]  # for the report's figures, such as a confusion matrix


@dataclass
class Totals:
    """What one rank, or one virtual rank, has added up over its share of a split."""

    split_size: int = 0
    sums: dict[str, list[Any]] = field(default_factory=dict)  # a total, and what divides it
    terms: dict[str, Tensor] = field(default_factory=dict)  # they share the loss's divisor
    collected: list[tuple[Any, Any]] = field(default_factory=list)  # (first id, items) by batch
    counts: dict[str, Tensor] = field(default_factory=dict)  # the items that are summed
    spare_values: int = 0  # how many were collected, even if they are no longer kept

    def add(self, task: Task, model: nn.Module, outputs: Any, batch: Batch) -> None:
        """Add one batch's loss, metrics and collected items."""
        loss: Any = task.validation_loss(outputs, batch)
        terms = {name: precise_sum(values.detach()) for name, values in named_terms(loss).items()}
        for name, value in terms.items():
            self.terms[name] = self.terms.get(name, 0) + value
        self._add("loss", torch.stack(list(terms.values())) if terms else loss, task.weight(batch))
        for name, values in task.metrics(outputs, batch).items():
            values = torch.as_tensor(values)
            # A single number is taken as the mean over the batch's examples.
            values = values if values.ndim else values.expand(len(batch))
            self._add(name, values, values.numel())
        items = _checked_items(task.collect(model, outputs, batch), len(batch))
        if isinstance(items, dict):
            for name in [name for name in items if name.startswith(SUMMED)]:
                self.counts[name] = self.counts.get(name, 0) + items.pop(name)
            self.spare_values += sum(t.numel() for n, t in items.items() if n.startswith(SPARE))
            if self.spare_values > _most_spare_values(self.split_size):
                items = _without_spare(items)
        self.collected.append((int(batch.ids[0]), items))

    def _add(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        pair = self.sums.setdefault(name, [0.0, 0.0])
        pair[0] += precise_sum(values.detach())
        pair[1] += precise_sum(weight) if isinstance(weight, Tensor) else weight


def _most_spare_values(examples: int) -> int:
    return max(SPARE_VALUES, SPARE_VALUES_PER_EXAMPLE * examples)


def _without_spare(items: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in items.items() if not name.startswith(SPARE)}


def _has_too_many_spare_values(totals: list[Totals]) -> bool:
    size = max(own.split_size for own in totals)
    return sum(own.spare_values for own in totals) > _most_spare_values(size)


def _checked_items(items: Any, count: int) -> list[Any] | dict[str, Tensor]:
    """Check and copy what `collect` returned. A view would send its whole base to other ranks."""
    if isinstance(items, Mapping) and all(torch.is_tensor(t) and t.ndim for t in items.values()):
        # They stay on the device, so that evaluation doesn't wait for it after each batch.
        return {name: tensor.detach().clone() for name, tensor in items.items()}
    is_array = isinstance(items, Tensor | np.ndarray) and items.ndim > 0
    is_sequence = is_array or (isinstance(items, Sequence) and not isinstance(items, str))
    if not is_sequence or len(items) != count:
        length = f" of length {len(items)}" if is_sequence else ""
        raise UsageError(
            f"The task's collect returned a {type(items).__name__}{length} for {count} examples. "
            "Return a sequence with an item for each, such as list(zip(predictions, targets)), "
            "or a dict of tensors to concatenate."
        )
    items = items.cpu() if isinstance(items, Tensor) else items
    return map_tensors(list(items), lambda tensor: tensor.detach().to("cpu", copy=True))


def finalise(task: Task, totals: list[Totals], split: str, *, in_detail: bool = False) -> Scores:
    """Turn the totals of all ranks into the split's metrics."""
    metrics = _means(task, totals)
    items = _joined_items(totals)
    for hook, scores in (
        ("derived_metrics", task.derived_metrics(dict(metrics))),
        ("score", task.score(items)),
    ):
        if not isinstance(scores, Mapping):
            kind = type(scores).__name__
            raise UsageError(f"The task's {hook} returned a {kind}. Return a dict of numbers.")
        for name, value in scores.items():
            _refuse_taken(name, metrics, "score")
            metrics[name] = _as_number(name, value)
    named = {f"{split}/{name}": value for name, value in metrics.items()}
    return Scores(named, task.report_details(items) if in_detail else {})


def _means(task: Task, totals: list[Totals]) -> dict[str, float]:
    """Return the mean of the loss, of each metric and of each term of the loss."""
    means, divisors = {}, {}
    for name in dict.fromkeys(name for own in totals for name in own.sums):
        pairs = [own.sums[name] for own in totals if name in own.sums]
        total, weight = (math.fsum(map(float, column)) for column in zip(*pairs, strict=True))
        if name == "loss" and not task.divides_by_weight:
            weight = 1
        divisors[name] = weight or math.nan
        means[name] = total / divisors[name]
    for name in dict.fromkeys(name for own in totals for name in own.terms):
        _refuse_taken(name, means, "loss term")
        means[name] = math.fsum(float(own.terms.get(name, 0)) for own in totals) / divisors["loss"]
    return means


def _joined_items(totals: list[Totals]) -> list[Any] | dict[str, Tensor]:
    """Join what was collected of all batches, in the order of the split."""
    placed = sorted((pair for own in totals for pair in own.collected), key=itemgetter(0))
    parts = [items for _, items in placed]
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if _has_too_many_spare_values(totals):
        parts = list(map(_without_spare, parts))
    parts += [own.counts for own in totals]
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise UsageError(f"The task's score {name} is not one number: {value!r:.200}")
    return float(value)


def _refuse_taken(name: str, taken: Mapping[str, float], what: str) -> None:
    if name in taken:
        raise UsageError(f"The task's {what} {name} has the name of another metric. Rename one.")


@contextmanager
def scoring(model: Replica, average: Average | None) -> Iterator[None]:
    """Put the model in evaluation mode, with the averaged weights if there are any."""
    with average.applied() if average else nullcontext(), model.evaluating():
        yield


@dataclass
class Evaluator:
    """Scores a split, and any further ones, in fp32 whatever the precision of training."""

    split: str
    model: Replica
    task: Task
    loader: Loader | None  # None if the split is the union of the further ones
    average: Average | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    further: Mapping[str, Loader] = field(default_factory=dict)
    may_shrink: bool = True  # its micro-batches, where a loader allows that
    told: set[str] = field(default_factory=set)  # the splits of which a metric was left out

    def validate(self, progress: Progress) -> dict[str, float]:
        """Return the metrics of a run in training. Raise Diverged if a loss is not finite."""
        scores = self.score(progress).metrics
        for split in (self.split, *self.further):
            if not math.isfinite(loss := scores[f"{split}/loss"]):
                raise Diverged(f"At step {progress.step} {split}/loss is not finite ({loss}).")
        return scores

    def score(self, progress: Progress, *, in_detail: bool = False) -> Scores:
        """Score all splits. Every rank must call this, and all get rank 0's result."""
        with scoring(self.model, self.average):
            further = {
                name: self._gather(loader, progress) for name, loader in self.further.items()
            }
            own = self._gather(self.loader, progress) if self.loader else _pooled(further)
            scores = self._finalise(own, self.split, in_detail)
            for name, totals in further.items():
                scores.metrics |= self._finalise(totals, name, in_detail=False).metrics
        return self.model.ranks.from_main(scores)  # they must agree on the best and on stopping

    def _finalise(self, totals: list[Totals], split: str, in_detail: bool) -> Scores:
        randomness.seed_all(0, self.model.ranks.device)  # a score may be random, as k-means is
        if split not in self.told and _has_too_many_spare_values(totals):
            self.told.add(split)
            log.info(f"{split}/auroc is left out: it needs all of the split's logits in memory.")
        return finalise(self.task, totals, split, in_detail=in_detail)

    def _gather(self, loader: Loader, progress: Progress) -> list[Totals]:
        """Return the totals of each rank over one split, or else those of each virtual rank."""
        loader.set_epoch(progress.epoch)
        while True:
            randomness.seed_all(0, self.model.ranks.device)  # the same, whatever came before
            try:
                own = map_tensors(self._add_up(loader, progress), Tensor.cpu)
                by_part = {k: v for one in self.model.ranks.gather(own) for k, v in one.items()}
                return [by_part[part] for part in sorted(by_part)]
            except (RuntimeError, MemoryError) as error:
                if not (self.may_shrink and loader.shrink_after(error)):
                    raise

    def _add_up(self, loader: Loader, progress: Progress) -> dict[int, Totals]:
        """Keep the parts apart, so that virtual ranks add up in one order on any real ones."""
        totals = defaultdict[int, Totals](partial(Totals, loader.sampler.size or 0))
        virtual_ranks = VirtualRanks(loader, self.model.ranks)
        for index, local in enumerate(loader):
            # A cluster won't wait for a long evaluation. The resumed run does it again.
            if index and self.model.ranks.any(bool(self.stop))[0]:
                raise self.stop.interruption()
            batches = virtual_ranks.micro_batches(local.at(progress), -1 - index)
            if local.whole:
                self._add_whole(local, batches, totals)
                continue
            for batch, part in zip(batches, local.parts, strict=True):
                place = self.model.ranks.rank if part is None else part
                with self._by_itself():
                    self.model.evaluation_pass(partial(self._add, batch, totals, place))
        return dict(totals)

    def _by_itself(self) -> AbstractContextManager[Any]:
        return self.model.undoing() if self.model.undoes_each_batch else nullcontext()

    def _add(self, batch: Batch, totals: dict[int, Totals], place: int) -> None:
        outputs = self.task.forward(self.model.module, batch)
        if not batch.is_dummy:
            totals[place].add(self.task, self.model.module, outputs, batch)

    def _add_whole(
        self, local: LocalBatch, batches: Iterable[Batch], totals: dict[int, Totals]
    ) -> None:
        """Join the outputs of all ranks, for a loss that compares examples. Rank 0 counts them."""
        own_outputs = []
        for batch in batches:
            with self._by_itself():
                own_outputs.append(self.task.forward(self.model.module, batch))
        joined = JoinedOutputs(local, own_outputs, self.model.ranks)
        if self.model.ranks.is_main and local.whole:
            with self._by_itself():
                totals[0].add(self.task, self.model.module, joined.outputs, local.whole)


def _pooled(by_split: Mapping[str, list[Totals]]) -> list[Totals]:
    """Treat several splits as one, with the items of each after those of the one before."""
    return [
        replace(own, collected=[((number, place), items) for place, items in own.collected])
        for number, totals in enumerate(by_split.values())
        for own in totals
    ]
