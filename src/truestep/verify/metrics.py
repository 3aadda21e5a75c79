"""Exact metrics: the same examples are evaluated as one batch, and in smaller ones."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from truestep.adapters.additivity import has_own_collate
from truestep.adapters.probe import guessing
from truestep.errors import listed
from truestep.task import is_built_in
from truestep.verify.guarantees import Guarantee, limited, unverified, verified
from truestep.verify.late import Number, acting_late, differing_numbers, fast_forward, numbers_in
from truestep.verify.record import Record, rounding_of
from truestep.verify.stage import Stage

DRAWS = 3  # of the weights, since an untrained model's F1, say, may be 0 in every batch
LOSS = "val/loss"
INSTEAD_OF_MEANS = (
    "So it isn't the value of the split. Return a value for each example or token, whose exact "
    "mean is logged, or compute it over the whole split with the task's collect and score."
)


@dataclass(frozen=True)
class Metrics:
    """What evaluating showed."""

    exact: Guarantee
    undoes_each_batch: bool = False  # they are exact, or more so, once that is done
    has_batch_metrics: bool = False  # the outputs are exact, but a metric of the task's isn't
    follows_layout: bool = False  # they differ between micro-batches of one batch too


class Scored(NamedTuple):
    record: Record
    numbers: dict[str, Number]  # in the state that evaluating left


@dataclass(frozen=True)
class Trial:
    """Evaluates the stage's held-out examples with the noise held."""

    stage: Stage
    draw: int  # later ones have other weights

    def score(
        self,
        size: int | None = None,
        *,
        cuts: bool = False,
        seed: int = 0,
        late: Collection[str] = (),
    ) -> Scored:
        """Evaluate in batches of this `size` or, if it `cuts`, in such micro-batches of one."""
        stage, record = self.stage, Record()
        with stage.trainer(steps=False) as scene:
            scene.wake_zero_weights()
            for _ in range(self.draw):
                stage.probe.perturb_weights()
            scene.hold_noise(seed)
            if late:
                fast_forward(stage.reachable(), late)
            scene.keep_what_evaluation_leaves()  # so that the counters show
            # A loss that compares examples is always evaluated in batches of training's size.
            cuts = cuts or stage.probe.compares_examples
            scores = scene.evaluate(None if cuts else size, size)
            numbers = numbers_in(stage.reachable())
        # A built-in metric is exact, but rounding may tip a guess that is nearly a tie.
        record.add_numbers({LOSS: scores[LOSS]} if is_built_in(stage.probe.task) else scores)
        return Scored(record, numbers)

    def differing(self, first: Scored, second: Scored) -> list[str]:
        # Weights with noise magnify rounding.
        tolerance = rounding_of(self.stage.probe.model) * 4**self.draw
        return first.record.differing(second.record, tolerance)

    def disagreement(self, whole: Scored, size: int, *, cuts: bool = False) -> list[str]:
        """Name the metrics that differ in smaller batches, now or once a counter is large."""
        parts = self.score(size, cuts=cuts)

        def differing_with(late: list[str]) -> list[str]:
            return self.differing(whole, self.score(late=late))

        if names := self.differing(whole, parts):
            return names
        counters = differing_numbers(whole.numbers, parts.numbers)
        late = acting_late(counters, lambda some: bool(differing_with(some)))
        return differing_with(late) if late else []


def rehearse_metrics(stage: Stage) -> Metrics:
    """Raise whatever evaluating one batch raises."""
    probe, count = stage.probe, len(stage.held_out or ())
    sizes = [count // 3 + 1]
    if has_own_collate(probe) and not probe.is_costly:
        sizes.append(1)  # which alone is sure to have another padding
    compared = False
    for draw in range(1 if probe.is_costly or is_built_in(probe.task) else DRAWS):
        trial = Trial(stage, draw)
        whole = trial.score()
        for size in sizes:
            with guessing():
                if names := trial.disagreement(whole, size):
                    return _explain(trial, whole, size, names)
                compared = True
    if not compared:
        return Metrics(unverified("It fails on smaller batches."))
    return Metrics(verified(f"Batches of {count} and of {sizes[0]} gave the same metrics."))


def _explain(trial: Trial, whole: Scored, size: int, names: list[str]) -> Metrics:
    """Find out why these metrics differ, and whether that can be made right."""
    if set(names) <= set(trial.differing(whole, trial.score(seed=1))):
        return Metrics(unverified("Evaluation draws random numbers that can't be held still."))
    if undone := _with_each_batch_undone(trial, whole):
        return undone
    reason = f"{listed(names, 4)} depends on which examples share an evaluation batch."
    follows_layout = bool(trial.disagreement(whole, size, cuts=True))
    if LOSS in names:  # then the model's outputs differ, and the metrics only follow them
        return Metrics(limited(reason), follows_layout=follows_layout)
    exact = limited(f"{reason} {INSTEAD_OF_MEANS}")
    return Metrics(exact, has_batch_metrics=True, follows_layout=follows_layout)


def _with_each_batch_undone(trial: Trial, whole: Scored) -> Metrics | None:
    """Return the outcome where no batch sees what an earlier one left, if that is any better."""
    stage = trial.stage
    if stage.probe.plan.undoes_each_batch:
        return None
    undoing = replace(stage, probe=stage.probe.with_plan(undoes_each_batch=True))
    with guessing():
        # A task that adds its scores up in attributes would lose them.
        if not trial.differing(whole, replace(trial, stage=undoing).score()):
            found = rehearse_metrics(undoing)
            if found.exact.status == "verified":
                return replace(found, undoes_each_batch=True)
    return None
