"""Repeatable and resumable: a few updates straight through, against the same with interruptions."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.errors import UsageError, first_line, listed
from truestep.state.generators import is_unseeded
from truestep.verify.guarantees import Guarantee, limited, unverified, verified
from truestep.verify.record import WIDEST_ROUNDING, Difference, Record, rounding_of, widened
from truestep.verify.stage import Scene, Stage

USE_SEEDS = "Give each generator a seed, or draw from the global ones of torch, NumPy or Python."


class CannotBeSaved(UsageError):
    """The first checkpoint would fail, so the run is refused."""


@dataclass
class Play:
    """A rehearsed run, and what was seen of its state."""

    record: Record = field(default_factory=Record)
    changing: list[str] = field(default_factory=list)  # attributes
    unsaved: list[str] = field(default_factory=list)  # those of them that no checkpoint holds
    iterators: list[str] = field(default_factory=list)  # that it advanced, and that can't be saved
    unseeded: list[str] = field(default_factory=list)  # generators that it drew from


@dataclass(frozen=True)
class Updates:
    """What the updates showed."""

    repeatable: Guarantee
    resumable: Guarantee
    trace: Guarantee | None = None  # the limit on the metrics, if evaluating left a trace
    spread: Difference = field(default_factory=Difference)  # between two equal runs
    changing: tuple[str, ...] = ()
    needless: tuple[str, ...] | None = None
    unknown: Guarantee | None = None  # what stands for any comparison, if no two runs agree


def play(stage: Stage, *, stops: Collection[int] = (), evaluates: bool = False) -> Play:
    """Train through the stage's steps. After so many updates as in `stops`, start anew and load."""
    seen, checkpoint, done = Play(), None, 0
    for end in sorted({*stops, len(stage.steps)}):
        with stage.trainer(steps=True) as scene:
            trainer = scene.trainer
            if checkpoint:
                trainer.state.load_state_dict(checkpoint)
                checkpoint = None
            for number, step in enumerate(stage.steps[done:end], start=done + 1):
                seen.record.add_numbers({"the loss": scene.update(step)})
                seen.record.add_gradients(trainer.model)
                seen.record.add_weights(trainer.model)
                if evaluates and stage.held_out and number < min(3, len(stage.steps)):
                    scene.evaluate()
            done = end
            if end < len(stage.steps):
                checkpoint = _save(scene)
            else:
                _finish(scene, seen)
    return seen


def _save(scene: Scene) -> dict[str, object]:
    try:
        return scene.snapshot.copy_of(scene.trainer.state.state_dict())
    except UsageError as problem:
        raise CannotBeSaved(problem) from None


def _finish(scene: Scene, seen: Play) -> None:
    """Note what the updates have done to the state, and score the model if that is cheap."""
    attributes, stage = scene.attributes, scene.stage
    seen.changing = list(attributes.changes())
    seen.unsaved = attributes.state_dict()[0]["unsaved"] if seen.changing else []
    seen.iterators = list(scene.snapshot.drawn_from())
    generators = scene.snapshot.found.generators
    unseeded = [name for name, generator in generators.items() if is_unseeded(generator)]
    changed = {change.name for change in scene.snapshot.changes()} if unseeded else ()
    seen.unseeded = [name for name in unseeded if name in changed]
    if stage.held_out and not stage.probe.is_costly:
        seen.record.add_numbers(scene.evaluate())


def rehearse_updates(stage: Stage) -> Updates:
    """Raise whatever the plain updates raise. Only a difference costs more than two runs."""
    straight, count = play(stage), len(stage.steps)
    stops = {1, max(1, count - 2)}
    try:
        interrupted = play(stage, stops=stops, evaluates=True)
        is_exact = not straight.record.difference(interrupted.record).size
    except CannotBeSaved:
        raise
    except Exception:  # the runs below show which interruption it is
        is_exact = False
    repeatable = verified(f"Two runs of {count} updates were bit-identical.")
    resumable = verified("A run that was saved and loaded on its way was bit-identical.")
    found = Updates(repeatable, resumable) if is_exact else _tell_apart(stage, straight, stops)
    repeatable, resumable = found.repeatable, found.resumable
    if straight.unseeded:
        repeatable = limited(f"{listed(straight.unseeded)} has no seed. {USE_SEEDS}")
    if straight.iterators:
        resumable = limited(
            f"Training advances {listed(straight.iterators)}, whose place no checkpoint can hold. "
            "Compute its items from batch.step."
        )
    needless = tuple(straight.unsaved) if resumable.status == "verified" else None
    return replace(
        found,
        repeatable=repeatable,
        resumable=resumable,
        changing=tuple(straight.changing),
        needless=needless,
    )


def _tell_apart(stage: Stage, straight: Play, stops: Collection[int]) -> Updates:
    """Find out which of repeating, resuming and evaluating makes the difference."""
    again = play(stage).record
    repeatable = verified(f"Two runs of {len(stage.steps)} updates were bit-identical.")
    is_repeated = not straight.record.difference(again).size
    # Adam makes whole steps of rounding errors, so then the weights count through the gradients.
    spread = straight.record.difference(again, with_weights=False)
    tolerance = 0.0 if is_repeated else widened(rounding_of(stage.probe.model), spread)
    if not is_repeated:
        first = Record(straight.record.groups[:2]).difference(Record(again.groups[:2]))
        if first.size > rounding_of(stage.probe.model) or spread.size > WIDEST_ROUNDING / 10:
            return _not_repeatable(spread)
        reason = "Two runs differ by rounding. On a GPU, trainer.deterministic=true ends that."
        repeatable = Guarantee("limited", reason, is_rounding=True)

    def differs(**interruption: Any) -> str | None:
        try:
            other = play(stage, **interruption).record
        except CannotBeSaved:
            raise
        except Exception as error:
            return f"it fails ({first_line(error)})"
        difference = straight.record.difference(other, with_weights=is_repeated)
        return f"{difference.place} differs" if difference.size > tolerance else None

    exactly = "was bit-identical" if is_repeated else "agreed within the rounding of a repeat"
    resumable = verified(f"A run that was saved and loaded on its way {exactly}.")
    if problem := differs(stops=stops):
        cause = "Some state is in a place that no checkpoint reaches"
        if straight.unsaved:
            cause = f"No checkpoint can hold {listed(straight.unsaved, 4)}"
        fix = "Save it in a state_dict, or in a module's get_extra_state."
        resumable = limited(f"After a save and a load, {problem}. {cause}. {fix}")
    trace = None
    if problem := differs(evaluates=True):
        trace = limited(
            f"Evaluating changes state that truestep can't put back: after it, {problem}. "
            "Change that state only while model.training is true."
        )
    return Updates(repeatable, resumable, trace, spread)


def _not_repeatable(spread: Difference) -> Updates:
    reason = (
        f"Between two runs from the same start, {spread.place} differs, through an unseeded "
        f"generator, the clock, or state that is kept outside the model and the task. {USE_SEEDS}"
    )
    no_resume = limited("The run doesn't repeat, so a resumed one won't either.")
    return Updates(limited(reason), no_resume, unknown=unverified("The run doesn't repeat."))
