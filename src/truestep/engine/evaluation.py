"""Adding up a split's metrics so that every example, or token, counts once."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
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
from truestep.hooks import hooks_of
from truestep.task import Batch, Scores, Task
from truestep.utils import randomness
from truestep.utils.signals import StopRequest
from truestep.utils.tensors import map_tensors, precise_sum


class Accumulator:
    """One rank's running totals over a split."""

    def __init__(self, task: Task, model: nn.Module | None = None) -> None:
        self._task, self._hooks, self._model = task, hooks_of(task), model
        self._rows: list[dict[str, Tensor]] = []
        self._sums: dict[str, list[Any]] = {}  # per name, a total and what it is divided by
        self._terms: dict[str, Tensor] = {}  # they share the loss's divisor
        self._items: list[tuple[int, Any]] = []  # each beside its example's position

    def add(self, outputs: Any, batch: Batch) -> None:
        loss: Any = self._task.validation_loss(outputs, batch)
        terms = {name: precise_sum(values.detach()) for name, values in named_terms(loss).items()}
        for name, value in terms.items():
            self._terms[name] = self._terms.get(name, 0) + value
        total = torch.stack(list(terms.values())) if terms else loss
        self._add("loss", total, self._task.weight(batch))
        for name, values in self._task.metrics(outputs, batch).items():
            values = torch.as_tensor(values)
            # A single number is taken as the mean over the batch's examples.
            values = values if values.ndim else values.expand(len(batch))
            self._add(name, values, values.numel())
        self._rows.append(map_tensors(self._task._collect(outputs, batch), Tensor.detach))
        if self._hooks.collect and self._model is not None:
            items = _one_each(self._hooks.collect(self._model, outputs, batch), len(batch))
            self._items += zip(batch.ids.tolist(), items, strict=True)

    def _add(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        pair = self._sums.setdefault(name, [0.0, 0.0])
        pair[0] += precise_sum(values.detach())
        pair[1] += precise_sum(weight) if isinstance(weight, Tensor) else weight

    def state(self) -> dict[str, Any]:
        on_device = {"sums": self._sums, "terms": self._terms, "rows": _joined(self._rows)}
        return map_tensors(on_device, Tensor.cpu) | {"items": self._items}

    def finalise(
        self, states: list[dict[str, Any]], split: str, *, in_detail: bool = False
    ) -> Scores:
        means, divisors = {}, {}
        for name in dict.fromkeys(name for state in states for name in state["sums"]):
            pairs = [state["sums"][name] for state in states if name in state["sums"]]
            total, weight = (math.fsum(map(float, column)) for column in zip(*pairs, strict=True))
            if name == "loss" and not self._task.divides_by_weight:
                weight = 1
            divisors[name] = weight or math.nan
            means[name] = total / divisors[name]
        for name in dict.fromkeys(name for state in states for name in state["terms"]):
            _refuse_taken(name, means, "loss term")
            total = math.fsum(float(state["terms"].get(name, 0)) for state in states)
            means[name] = total / divisors["loss"]
        for name, value in self._users_scores(states).items():
            _refuse_taken(name, means, "score")
            means[name] = value
        rows = _joined([state["rows"] for state in states])
        scores = self._task._score(rows, means["loss"])
        named = {f"{split}/{name}": value for name, value in (means | scores.metrics).items()}
        return Scores(named, scores.details | (self._task._details(rows) if in_detail else {}))

    def _users_scores(self, states: list[dict[str, Any]]) -> dict[str, float]:
        if self._hooks.score is None:
            return {}
        placed = sorted((pair for state in states for pair in state["items"]), key=itemgetter(0))
        scores = self._hooks.score([item for _, item in placed])
        if not isinstance(scores, Mapping):
            kind = type(scores).__name__
            raise UsageError(f"The task's score returned a {kind}. Return a dict of numbers.")
        return {name: _as_number(name, value) for name, value in scores.items()}


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise UsageError(f"The task's score {name} is not one number: {value!r:.200}")
    return float(value)


def _refuse_taken(name: str, taken: Mapping[str, float], what: str) -> None:
    if name in taken:
        raise UsageError(f"The task's {what} {name} has the name of another metric. Rename one.")


def _one_each(items: Any, count: int) -> list[Any]:
    """On the CPU, and as copies: a row that is a view would take its whole batch to other ranks."""
    is_array = isinstance(items, Tensor | np.ndarray) and items.ndim > 0
    is_sequence = is_array or (isinstance(items, Sequence) and not isinstance(items, str))
    if not is_sequence or len(items) != count:
        length = f" of length {len(items)}" if is_sequence else ""
        raise UsageError(
            f"The task's collect returned a {type(items).__name__}{length} for {count} examples. "
            "Return a sequence with an item for each, such as list(zip(predictions, targets))."
        )
    items = items.cpu() if isinstance(items, Tensor) else items
    return map_tensors(list(items), lambda tensor: tensor.detach().to("cpu", copy=True))


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


State = dict[str, Any]  # an accumulator's
Average = Ema | ScheduleFree  # weights that are scored and shipped in place of those in training


@contextmanager
def scoring(model: Replica, average: Average | None) -> Iterator[None]:
    """Inside, `model.module` is the model that is scored and shipped."""
    with average.applied() if average else nullcontext(), model.evaluating():
        yield


@dataclass
class Evaluator:
    """Scores a split, and any further ones, in fp32 whatever the precision of training."""

    split: str
    model: Replica
    task: Task
    loader: Loader | None  # None if the split is just the further ones together
    average: Average | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    further: Mapping[str, Loader] = field(default_factory=dict)

    def validate(self, step: int, total_steps: int) -> dict[str, float]:
        """The metrics of a run in training, which a loss that is not finite ends."""
        scores = self.score(step, total_steps).metrics
        for split in (self.split, *self.further):
            if not math.isfinite(loss := scores[f"{split}/loss"]):
                raise Diverged(f"At step {step} {split}/loss is not finite ({loss}).")
        return scores

    def score(self, step: int, total_steps: int, *, in_detail: bool = False) -> Scores:
        ranks = self.model.ranks
        with scoring(self.model, self.average):
            states = {
                name: self._states(one, step, total_steps) for name, one in self.further.items()
            }
            own = self._states(self.loader, step, total_steps) if self.loader else _pooled(states)
            scores = self._finalise(own, self.split, in_detail)
            for name in self.further:
                scores.metrics |= self._finalise(states[name], name, in_detail=False).metrics
        return ranks.from_main(scores)  # the ranks must agree on the best and on stopping

    def _finalise(self, states: list[State], split: str, in_detail: bool) -> Scores:
        randomness.seed_all(0, self.model.ranks.device)  # for a score that draws, as k-means does
        return Accumulator(self.task).finalise(states, split, in_detail=in_detail)

    def _states(self, loader: Loader, step: int, total_steps: int) -> list[State]:
        """Each rank's totals over one split."""
        while True:
            randomness.seed_all(0, self.model.ranks.device)  # whichever splits came before
            try:
                return self.model.ranks.gather(self._accumulate(loader, step, total_steps).state())
            except (RuntimeError, MemoryError) as error:
                if not loader.shrink_after(error):
                    raise

    def _accumulate(self, loader: Loader, step: int, total_steps: int) -> Accumulator:
        accumulator = Accumulator(self.task, self.model.module)
        virtual_ranks = VirtualRanks(loader, self.model.ranks)
        for index, local in enumerate(loader):
            # A cluster won't wait for a long evaluation. The resumed run does it again.
            if index and self.model.ranks.any(bool(self.stop))[0]:
                raise self.stop.interruption()
            passes = virtual_ranks.passes(local.at(step, total_steps), -1 - index)
            if local.whole:
                self._add_whole(local, passes, accumulator)
            else:
                for batch in passes:
                    self.model.evaluation_pass(partial(self._add, batch, accumulator))
        return accumulator

    def _add(self, batch: Batch, accumulator: Accumulator) -> None:
        outputs = self.task.forward(self.model.module, batch)
        if not batch.is_dummy:
            accumulator.add(outputs, batch)

    def _add_whole(self, local: LocalBatch, passes: Iterable[Batch], into: Accumulator) -> None:
        own_outputs = [self.task.forward(self.model.module, batch) for batch in passes]
        joined = JoinedOutputs(local, own_outputs, self.model.ranks)
        if self.model.ranks.is_main and local.whole:
            into.add(joined.outputs, local.whole)


def _pooled(by_split: Mapping[str, list[State]]) -> list[State]:
    """As one split's, with the items of each after those of the one before."""
    return [
        state | {"items": [((number, position), item) for position, item in state["items"]]}
        for number, states in enumerate(by_split.values())
        for state in states
    ]
