"""Running the real Trainer on a few examples, inside a sandbox that undoes all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.adapters.noise import HeldNoise
from truestep.adapters.probe import Probe
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import FixedExamples, unwrapped
from truestep.data.items import ItemReader
from truestep.data.loader import Loader
from truestep.data.samplers import Examples, IndexBatchSampler
from truestep.distributed.layout import Layout
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
from truestep.engine.averaging import ScheduleFree, is_schedule_free
from truestep.engine.evaluation import Evaluator
from truestep.engine.loop import Trainer
from truestep.engine.optimizers import optimizers_in
from truestep.engine.schedule import Schedule
from truestep.models.recompute import checkpoint_activations
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.optim.schedulers import ScheduleInputs, SchedulerConfig
from truestep.state.attributes import Attributes
from truestep.state.generators import hold
from truestep.state.reachable import Reachable
from truestep.state.snapshot import Snapshot
from truestep.task import Batch, is_built_in, overrides
from truestep.utils import randomness
from truestep.utils.global_generators import TWISTERS
from truestep.utils.modules import replace_method
from truestep.utils.tensors import map_tensors

UPDATES, COSTLY_UPDATES = 6, 2
BATCHES = 3  # different ones, which the updates go through in turn
RATE = 1e-3  # the same for all trials of a sweep, and low enough for any of them
GOLDEN = 0.618  # whose multiples spread evenly between 0 and 1


@dataclass(frozen=True)
class Recipe:
    """How a run's weights are stepped."""

    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    length: ScheduleInputs

    def build(self, model: Replica, undo: ExitStack) -> tuple[Optimizer, Schedule]:
        """Build the optimizer, and the user's scheduler if there is one. Any other is known."""
        undo.enter_context(self.optimizer.kept())
        undo.enter_context(self.scheduler.kept())
        optimizer = self.optimizer.for_trials(RATE).build(model)
        if self.scheduler.has_own_scheduler() and self.length.total_steps >= UPDATES:
            return optimizer, self.scheduler.build(optimizer, self.length)
        return optimizer, Schedule(optimizer)


@dataclass
class _AtAnyStep(Trainer):
    """Takes the epoch from the step that it is told, and not from its few examples."""

    epoch_at: Callable[[int], int] = int

    @property
    def epoch(self) -> int:
        return self.epoch_at(self.history.step)


@dataclass(frozen=True)
class Stage:
    """The objects of a run, with the few examples and steps on which they are rehearsed."""

    probe: Probe
    recipe: Recipe
    recomputes: bool  # trainer.activation_checkpointing
    batch_size: int
    steps: Sequence[int]  # the number of updates that each rehearsed one is told it follows
    train: Examples
    held_out: Examples | None  # None if the run evaluates nothing, or evaluating fails

    @contextmanager
    def trainer(self, layout: Layout | None = None, *, steps: bool) -> Iterator["Scene"]:
        """Build a trainer from the objects as they were given. Without `steps`, no weight moves."""
        probe, task = self.probe, self.probe.task
        with ExitStack() as undo:
            undo.enter_context(probe.data.own_state.kept())
            snapshot = undo.enter_context(probe.sandbox(training=True))
            if self.recomputes:
                checkpoint_activations(probe.model, undo)
            model = _OnItsDevice(probe.model, Ranks(probe.device), probe.plan.kept_in_eval)
            probe.plan.adapt_replica(model, task, probe.data.own_state)
            if steps:
                _copy_trainable_weights(snapshot, model)
                self.recipe.optimizer.lay_out(probe.model)
                optimizer, schedule = self.recipe.build(model, undo)
            else:
                optimizer = self._idle_optimizer(model, undo)
                schedule = Schedule(optimizer)
            switches = steps and is_schedule_free(type(optimizer))
            sampler = IndexBatchSampler(len(self.train), self.batch_size, shuffle=True)
            sampler.drop_last = True
            trainer = _AtAnyStep(
                model=model,
                task=task,
                optimizer=optimizer,
                schedule=schedule,
                loader=self.loader(self.train, sampler, layout or Layout()),
                total_steps=probe.setup.total_steps,
                clip_norm=1.0 if steps else None,
                schedule_free=ScheduleFree(model, optimizer) if switches else None,
                closure_use=probe.plan.closure_use if steps else None,
                epoch_at=probe.setup.epoch_at,
            )
            yield Scene(self, trainer, snapshot, undo)

    def _idle_optimizer(self, model: Replica, undo: ExitStack) -> Optimizer:
        """Return one that never steps. Adam would make rounding as large as any gradient."""
        optimizer = Optimizer(model.trainable.values(), {"lr": RATE})
        if overrides(self.probe.task, "before_step"):  # which may look for its own groups
            optimizer, _ = self.recipe.build(model, undo)
        for one in optimizers_in(optimizer):
            replace_method(one, "step", lambda: None, undo)
        return optimizer

    def loader(self, examples: Examples, sampler: IndexBatchSampler, layout: Layout) -> Loader:
        plan = self.probe.plan
        return Loader(
            plan.adapt_examples(examples),
            sampler,
            layout,
            self.probe.device,
            collates_whole=plan.collates_whole,
            keeps_whole=self.probe.compares_examples,
        )

    def reachable(self) -> Reachable:
        """Find the state of the model, the task and the collate function."""
        probe = self.probe
        roots = {"model": probe.model, "task": probe.task, "collate": probe.data.own_state.collate}
        return Reachable(roots)


@dataclass
class Scene:
    """One trainer on the stage. All that it does is undone when its context ends."""

    stage: Stage
    trainer: Trainer
    snapshot: Snapshot
    undo: ExitStack

    @property
    def attributes(self) -> Attributes:
        assert self.trainer.attributes is not None
        return self.trainer.attributes.own

    def update(self, step: int) -> float:
        """Do an update as if `step` were done, and return its loss."""
        history = self.trainer.history
        history.step = step
        self.trainer.update()
        record = history.close_step(0, {}, with_training=True)
        assert record is not None
        self.trainer.schedule.after_evaluation(record["train/loss"])
        return record["train/loss"]

    def evaluate(
        self, batch_size: int | None = None, micro_batch_size: int | None = None
    ) -> dict[str, float]:
        """Score the held-out examples, by default as one batch."""
        trainer, examples = self.trainer, self.stage.held_out
        assert examples is not None
        sampler = IndexBatchSampler(len(examples), batch_size or len(examples), endless=False)
        loader = self.stage.loader(examples, sampler, Layout(micro_batch_size=micro_batch_size))
        evaluator = Evaluator("val", trainer.model, trainer.task, loader, trainer.average)
        evaluator.told.add("val")  # the run says what it leaves out
        return evaluator.score(trainer.progress).metrics

    def keep_what_evaluation_leaves(self) -> None:
        """Undo only what the run undoes between the batches of one evaluation."""
        model, probe = self.trainer.model, self.stage.probe
        model.undoing = nullcontext
        if probe.plan.undoes_each_batch:
            probe.plan.adapt_replica(model, probe.task)

    def act_as_ranks(self) -> None:
        """Let each virtual rank start from the same attributes too, as real ranks do."""
        self.trainer.running.has_attributes = self.trainer.virtual_ranks.holds_attributes = True

    def hold_noise(self, seed: int) -> None:
        """Give all examples of an update the same random numbers, in whichever micro-batch.

        What can't be made constant follows the seed, and starts over in each forward pass.
        """
        probe, noise = self.stage.probe, self.undo.enter_context(HeldNoise())
        forward, generators = probe.task.forward, self.snapshot.found.generators.values()

        def held_forward(model: Any, batch: Batch) -> Any:
            done = self.trainer.loader.sampler.position
            noise.quantile = (0.1 + GOLDEN * done) % 1
            randomness.seed_all(own := randomness.derive_seed(seed, done), probe.device)
            for generator in (*TWISTERS, *generators):
                hold(generator, own, noise.quantile)
            return forward(model, batch)

        vars(probe.task)["forward"] = held_forward  # the sandbox takes it away

    def wake_zero_weights(self) -> None:
        """Give noise to the weights that start at zero, which would hide all that precedes them."""
        with torch.no_grad():
            for weight in self.trainer.model.trainable.values():
                if weight.is_floating_point() and not weight.any():
                    weight.normal_(0, 0.02)


def set_stage(
    probe: Probe, recipe: Recipe, recomputes: bool, batch_size: int, *, evaluates: bool
) -> Stage:
    """Choose the examples and the steps for batches of this size."""
    splits, held_out = probe.data.splits, None
    train = _few_examples(probe, "train", BATCHES * batch_size)
    batch_size = min(batch_size, len(train))
    if evaluates and len(splits) > 1:
        split = next(name for name in splits if name != "train")
        collates = [getattr(unwrapped(splits[name]), "collate", None) for name in (split, "train")]
        if len(probe.spread_ids(batch_size, split)) < batch_size and collates[0] is collates[1]:
            split = "train"
        held_out = _few_examples(probe, split, batch_size)
    return Stage(probe, recipe, recomputes, batch_size, _notable_steps(probe), train, held_out)


def _notable_steps(probe: Probe) -> list[int]:
    """Return the first steps, and for a user's task those at which it may do something new."""
    count, last = COSTLY_UPDATES if probe.is_costly else UPDATES, probe.setup.total_steps - 1
    steps = {moment.step for moment in probe.moments}
    if not (is_built_in(probe.task) or probe.is_costly):
        steps |= {step for step in (1, 2, 9, 99, last // 2) if step <= last}
    early = [step for step in range(min(count, last + 1)) if step not in steps]
    steps |= set(early[: max(0, count - len(steps))])
    return sorted(steps) + [last] * (count - len(steps))


def _few_examples(probe: Probe, split: str, count: int) -> Examples:
    """Return examples from all over a split. A dataset's are read once, so they can't vary."""
    examples, ids = unwrapped(probe.data.splits[split]), probe.spread_ids(count, split)
    if not isinstance(examples, DatasetExamples):
        return FixedExamples(examples, ids)
    items = _Items(examples.fetch_items(ids, 0))
    as_read: dict[str, Any] = {"rows": None, "reader": ItemReader(set()), "epochs": ()}
    return replace(examples, dataset=items, in_memory=True, **as_read)


class _Items(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        return map_tensors(super().__getitem__(index), Tensor.clone)  # collate may write to it


class _OnItsDevice(Replica):
    def for_saving(self, state: Any) -> Any:
        return state  # so that a large frozen weight is never copied


def _copy_trainable_weights(snapshot: Snapshot, model: Replica) -> None:
    """Copy them now, since an optimizer's own kernels may write to them unseen."""
    kept = {one.tensor: one for one in snapshot.tensors.values()}
    for name, weight in model.trainable.items():
        if weight not in kept:
            raise TypeError(f"{name} couldn't be put back")
        kept[weight].copy()
