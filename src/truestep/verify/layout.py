"""Any layout: the gradients of whole batches against those of uneven parts, with the noise held."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from truestep.adapters.probe import guessing
from truestep.distributed.layout import Layout
from truestep.engine.phases import NotFinite
from truestep.errors import first_line, listed
from truestep.task import is_built_in
from truestep.utils import randomness
from truestep.utils.devices import is_about_the_machine
from truestep.utils.tensors import checksum
from truestep.verify.guarantees import Cause, Guarantee, limited, unverified, verified
from truestep.verify.late import Number, acting_late, differing_numbers, fast_forward, numbers_in
from truestep.verify.record import Difference, Record, rounding_of, widened
from truestep.verify.stage import Scene, Stage

Found = tuple[Guarantee, tuple[Cause, ...]]


@dataclass
class Play:
    """The gradients of a few batches at the same weights, and the state that they left."""

    record: Record = field(default_factory=Record)
    finite_updates: int = 0
    attributes: dict[str, object] = field(default_factory=dict)  # a digest of each that changed
    buffers: dict[str, object] = field(default_factory=dict)
    numbers: dict[str, Number] = field(default_factory=dict)
    grown: list[str] = field(default_factory=list)  # lists

    def differing_state(self, other: "Play") -> list[str]:
        ours, theirs = (play.buffers | play.attributes for play in (self, other))
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


@dataclass(frozen=True)
class Trial:
    """A way to play the stage's batches."""

    stage: Stage
    seed: int | None  # of the noise that is held; None leaves it alone
    is_scored: bool

    def play(
        self, layout: Layout | None = None, *, jitters: bool = False, late: Collection[str] = ()
    ) -> Play:
        """`jitters` rounds the weights otherwise. The `late` numbers get large after one update."""
        seen = Play()
        with self.stage.trainer(layout, steps=False) as scene:
            scene.wake_zero_weights()
            if jitters:
                _jitter(self.stage.probe.changeable_weights())
            if layout and layout.virtual_ranks:
                scene.act_as_ranks()
            if self.seed is not None:
                scene.hold_noise(self.seed)
            first = numbers_in(scene.snapshot.found)
            for step in self.stage.steps:
                _update(scene, step, seen)
                if late:
                    fast_forward(self.stage.reachable(), late)
                    late = ()
            seen.numbers = numbers_in(self.stage.reachable())
            changed = differing_numbers(first, seen.numbers)
            seen.grown = [name for name in changed if first[name].is_length]
            _note_state(scene, seen)
            if self.is_scored and self.stage.held_out:
                seen.record.add_numbers({"val/loss": scene.evaluate()["val/loss"]})
        return seen


def _update(scene: Scene, step: int, seen: Play) -> None:
    try:
        seen.record.add_numbers({"the loss": scene.update(step)})
        seen.record.add_gradients(scene.trainer.model)
        seen.finite_updates += 1
    except NotFinite:  # as a mean over a random mask may be, with the noise held
        seen.record.add_failure()
        scene.trainer.loader.advance()


def _note_state(scene: Scene, seen: Play) -> None:
    model, generators = scene.trainer.model.module, scene.snapshot.found.generators
    for name, entry in scene.attributes.changes().items():
        if name not in generators:
            seen.attributes[name] = entry.digest
    seen.attributes |= scene.snapshot.drawn_from()
    moving = {name: model.get_parameter(name) for name in scene.stage.probe.plan.moving_weights}
    for name, tensor in (dict(model.named_buffers()) | moving).items():
        seen.buffers[f"model.{name}"] = checksum(tensor)


def rehearse_layout(stage: Stage, spread: Difference, *, on_ranks: bool) -> Found:
    """Raise whatever whole batches raise. `spread` is the rounding between two equal runs."""
    is_costly, tolerance = stage.probe.is_costly, widened(rounding_of(stage.probe.model), spread)
    if is_costly and is_built_in(stage.probe.task):  # which does the same at every step
        stage = replace(stage, steps=stage.steps[:1])
    # Holding the noise slows a small model down, and most have none.
    for seed in [0] if is_costly else [None, 0]:
        trial = Trial(stage, seed, is_scored=not is_costly)
        whole = trial.play()
        try:
            layout, parts = _play_in_parts(trial)
        except Exception as error:
            if is_about_the_machine(error):
                raise
            return limited(f"It fails on a part of a batch ({first_line(error)})."), ("batch",)
        if whole.record.difference(parts.record).size <= tolerance:
            break
    if not whole.finite_updates:
        return unverified("With its noise held still, no loss is finite."), ()
    if is_costly and (whole.differing_state(parts) or whole.grown):  # which takes time to show
        trial = Trial(replace(stage, steps=(3 * [*stage.steps])[:3]), 0, is_scored=True)
        whole, parts = trial.play(), trial.play(layout)
    found = _judge(trial, layout, whole, parts, tolerance)
    if on_ranks and found[0].status == "verified" and (whole.attributes or whole.buffers):
        layout = Layout(virtual_ranks=2)
        found = _judge(trial, layout, whole, trial.play(layout), tolerance)
    return found


def _play_in_parts(trial: Trial) -> tuple[Layout, Play]:
    size = trial.stage.batch_size
    with guessing():
        return (uneven := Layout(micro_batch_size=size // 3 + 1)), trial.play(uneven)
    halves = Layout(micro_batch_size=max(1, size // 2))  # some code takes only even sizes
    return halves, trial.play(halves)


def _judge(trial: Trial, layout: Layout, whole: Play, parts: Play, tolerance: float) -> Found:
    difference, state = whole.record.difference(parts.record), whole.differing_state(parts)
    if difference.size > tolerance:  # a ReLU at zero magnifies rounding, as a deep network does
        tolerance = widened(tolerance, whole.record.difference(trial.play(jitters=True).record))

    def differ(a: Play, b: Play) -> bool:
        return a.record.difference(b.record).size > tolerance

    if not differ(whole, parts):
        counters = differing_numbers(whole.numbers, parts.numbers)
        state = acting_late(counters, lambda late: differ(whole, trial.play(late=late)))
        state = state or acting_late(
            whole.grown, lambda late: differ(trial.play(late=late), trial.play(layout, late=late))
        )
        if not state:
            return verified("Uneven parts of a batch gave the gradients of the whole."), ()
    elif differ(whole, replace(trial, seed=1).play()) and not _mixes_examples(trial.stage):
        if state or trial.stage.probe.compares_examples:
            return unverified("It draws random numbers that can't be held still."), ()
        return verified("Swapping examples between batches changed no sum of their losses."), ()
    if not state:
        reason = "An example's gradient depends on the others in its micro-batch."
        return limited(reason), ("batch",)
    has_attributes = any(name not in whole.buffers for name in state)
    causes: tuple[Cause, ...] = ("batch", "attributes") if has_attributes else ("batch",)
    return limited(f"Each forward pass changes {listed(state, 4)}."), causes


def _mixes_examples(stage: Stage) -> bool:
    """Find out, for code whose noise can't be held, whether an example's loss depends on others.

    Halves of two batches are swapped. Each place in a batch keeps its noise, so a sum over the
    examples stays what it was.
    """
    probe, half = stage.probe, min(stage.batch_size // 2, len(stage.train) // 4)
    if probe.compares_examples or not half:
        return False
    examples = probe.plan.adapt_examples(stage.train)
    a, b, c, d = torch.arange(4 * half).chunk(4)

    def loss(seed: int, *halves: torch.Tensor) -> float:
        with probe.data.own_state.kept(), probe.sandbox(training=True):
            probe.perturb_weights()
            batch = examples.fetch(torch.cat(halves), 0).to(probe.device)
            randomness.seed_all(seed, probe.device)
            return sum(one.summed_loss(batch.clone()).item() for one in probe.each_phase())

    for seed in range(len(stage.steps)):
        losses = [loss(seed, *pair) for pair in ((a, b), (c, d), (a, d), (c, b))]
        if abs(sum(losses[:2]) - sum(losses[2:])) > 10 * probe.rounding() * max(map(abs, losses)):
            return True
    return False


@torch.no_grad()
def _jitter(weights: list[nn.Parameter]) -> None:
    with randomness.forked(weights[0].device if weights else randomness.CPU):
        for weight in (weight for weight in weights if weight.is_floating_point()):
            weight.add_(weight * torch.randn_like(weight), alpha=4 * torch.finfo(weight.dtype).eps)
