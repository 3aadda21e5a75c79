"""The steps from a config to checked objects: data, model and task, plan, and checks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep.adapters.find_scaling import find_scaling
from truestep.adapters.make_plan import make_plan, with_callable_model
from truestep.adapters.plan import Plan
from truestep.adapters.probe import TYPICAL_SIZE, Probe, Setup
from truestep.config.schema import Config
from truestep.data.examples import cast_floats
from truestep.data.labels import balance
from truestep.data.loader import BatchSampler
from truestep.data.spec import Caution, Data, DataSpec, describe_inputs
from truestep.distributed.ranks import Ranks
from truestep.doctor.data_checks import refuse_data_that_holds_the_model
from truestep.doctor.findings import Finding
from truestep.doctor.leak_checks import refuse_copying
from truestep.doctor.preflight import Preflight, preflight
from truestep.doctor.task_checks import (
    refuse_helpers_named_like_hooks,
    refuse_misfits,
    refuse_misspelt_hooks,
    refuse_model_of_another_trainer,
    warn_unless_it_runs,
)
from truestep.errors import UsageError
from truestep.models.initial_weights import load_initial_weights
from truestep.models.model_config import freeze
from truestep.models.mup import Scaling
from truestep.optim.schedulers import ScheduleInputs
from truestep.run.loaders import has_workers, largest_micro_batch, training_sampler
from truestep.storage.migrate import ReadingRules
from truestep.storage.state_dicts import parameter_digests
from truestep.task import Task, modules_of_task, refuse_misused_hooks
from truestep.utils import randomness
from truestep.utils.environment import usable_cores
from truestep.utils.modules import float_type, keeping_modes
from truestep.utils.options import CustomOption
from truestep.utils.randomness import CPU

FEWEST_COMPARED = 4  # examples on which a loss that compares them is tried
EPOCHS_WITHOUT_A_LENGTH = 10  # for what is done once an epoch, such as evaluating

plan_cache: dict[str, tuple[Plan, Preflight]] = {}  # by config; a sweep clears it at its end
data_cache: dict[str, Data] = {}  # the last trial's data, which a sweep's next one may share


def load_data(
    config: Config,
    stored: DataSpec | None = None,
    rules: ReadingRules | None = None,
    *,
    cached: bool = False,
) -> Data:
    """Read the data. `stored` is how a saved run read it. A rerun has that run's `rules`."""
    request = replace(config.task.data_request(stored), first_rules=rules or ReadingRules())
    if isinstance(config.data, CustomOption):
        request = replace(request, batch_size=config.trainer.batch_size)
    config.data.check_paths()
    times = [Path(path).stat().st_mtime_ns for path in config.data.paths().values()]
    key = repr((config.data, request, times))
    if key in data_cache:
        return data_cache[key]
    data_cache.clear()
    data = config.data.load(request)
    data.spec.inputs = describe_inputs(data.splits["train"])
    data.spec.rules = request.rules
    data.spec.earlier_batch_sizes = stored.earlier_batch_sizes if stored else []
    sampling = config.data.sampling()
    if sampling.folds:
        data.notes.append(f"validating on fold {sampling.fold}, of 0 to {sampling.folds - 1}")
    if sampling.sampler and not data.spec.batch_size:  # beside a DataLoader it is refused
        balance(data, request.ignore_index, shuffles=config.data.shuffle)
        if getattr(config.task, "class_weights", None) == "balanced":
            evidence = "With data.sampler=balanced too, rare classes are favoured twice."
            data.cautions.append(Caution("task.class_weights", evidence, "Choose one of the two."))
    if cached and not isinstance(config.data, CustomOption):  # a user's Dataset may carry state
        data_cache[key] = data
    return data


def refuse_findings(findings: Iterable[Finding], config: Config) -> None:
    """Raise for the first finding that would make a run's numbers wrong, unless it is allowed."""
    for finding in findings:
        finding.refuse_unless(config.allow)


def new_model(
    config: Config, spec: DataSpec, ranks: Ranks, scaling: Scaling | None = None
) -> nn.Module:
    """Build another model, with the weights that the run's own had before or after its scaling."""
    with randomness.forked(ranks.device, config.seed):
        model = config.model.build(spec)
    if scaling and not any(map(nn.parameter.is_lazy, model.parameters())):
        scaling.apply(model)
    return model


def constructed_weights(config: Config, spec: DataSpec, ranks: Ranks) -> dict[str, str]:
    """Digest a fresh model's weights, which a trainable-only checkpoint may omit if frozen.

    The model is built for this alone, so that a weight that differs each time stays in.
    """
    if not config.checkpoint.trainable_only or not holds_whole_model(config, ranks):
        return {}
    return parameter_digests(new_model(config, spec, ranks))


def holds_whole_model(config: Config, ranks: Ranks) -> bool:
    """Return whether this rank may try the model. Under fsdp, only rank 0 has room for that."""
    return ranks.is_main or config.distributed.name != "fsdp"


@dataclass(frozen=True)
class Objects:
    """A run's data, model and task on this rank, as its config builds them."""

    config: Config
    ranks: Ranks
    data: Data
    model: nn.Module
    task: Task
    task_settings: dict[str, Any]
    frozen: dict[str, bool] = field(default_factory=dict)  # what `freeze` returned
    scaling: Scaling = field(default_factory=Scaling)  # which the model has had
    plan: Plan = field(default_factory=Plan)  # which the data and the task follow

    def following(self, plan: Plan) -> "Objects":
        """Return these objects, with the data and the task adapted as the plan says."""
        data, task = plan.adapt_data(self.data), plan.adapt_task(self.task)
        return replace(self, plan=plan, data=data, task=task)

    @property
    def device(self) -> torch.device:
        """Return where the model is tried. One that is to be sharded waits on the CPU."""
        return CPU if self.config.distributed.name == "fsdp" else self.ranks.device

    def probe(self, device: torch.device | None = None) -> Probe:
        """Return a new probe. Don't keep it: it refers to weights that FSDP may replace."""
        config, ranks, batch_size = self.config, self.ranks, self.config.trainer.batch_size
        largest = largest_micro_batch(config, batch_size, ranks)
        # A loss that compares examples never sees a micro-batch, and may fail on one example.
        fewest = min(batch_size, FEWEST_COMPARED) if self.plan.takes_whole_batches(self.task) else 1
        may_shrink = config.trainer.micro_batch_size == "auto"
        may_retry = may_shrink or config.precision.may_overflow(ranks.device)
        length = schedule_inputs(config, self.data)
        setup = Setup(
            total_steps=length.total_steps,
            epoch_at=length.epoch_at,
            mode=config.distributed.mode(ranks.world_size),
            batch_size=batch_size,
            largest_micro_batch=max(largest, fewest),
            splits_batches=largest < batch_size,
            has_micro_batches=largest < math.ceil(batch_size / ranks.world_size) or may_shrink,
            has_virtual_ranks=config.trainer.virtual_ranks is not None,
            may_retry=may_retry or config.trainer.skip_spikes,
            precision=config.precision.format_on(ranks.device),
        )
        return Probe(self.model, self.task, self.data, device or self.device, setup, self.plan)


def build_objects(
    config: Config,
    data: Data,
    ranks: Ranks,
    undo: ExitStack,
    checkpoint: dict[str, Any] | None = None,
) -> Objects:
    """Build the model and the task from the seed. `undo` gives `fit`'s model back as it came."""
    resuming = checkpoint is not None
    config = config.with_batch_size(data.spec.batch_size)
    undo.callback(data.own_state.leave)
    data = config.debug.restrict(data, config.trainer.batch_size, config.seed)
    task_settings = config.task.settings(data)
    randomness.seed_all(config.seed, ranks.device)
    model = config.model.build(data.spec)
    task = config.task.build(data.spec, task_settings)
    refuse_misused_hooks(task)
    if config.task.name == "auto" and not resuming:
        refuse_model_of_another_trainer(model)
    objects = Objects(config, ranks, data, model, task, task_settings)

    undo.enter_context(keeping_modes(model))
    if not config.optimizer.is_recipe():  # whose code may view a weight as a matrix
        config.model.lay_out(model, ranks.device)
    for module in (model, *modules_of_task(task)):
        module.to(objects.device)
    _materialise_lazy_layers(objects.probe())
    if checkpoint:
        (scaling := Scaling.from_checkpoint(checkpoint)).apply_to_forward(model)
    else:
        (scaling := _find_scaling(objects)).apply(model)
    if config.init_from and not resuming:
        source, labels = Path(config.init_from), data.spec.labels
        load_initial_weights(
            model, source, labels, scaling, config.allow, partial=config.init_partial
        )
    refuse_helpers_named_like_hooks(objects.probe())
    return replace(objects, frozen=freeze(model, config.model.freeze, undo), scaling=scaling)


def _find_scaling(objects: Objects) -> Scaling:
    """Compare the model with its mup_base. Every rank must call this, and all get rank 0's."""
    config, ranks, scaling = objects.config, objects.ranks, Scaling()
    if not config.model.mup_base:
        return scaling
    if holds_whole_model(config, ranks):
        probe = objects.probe().with_moments()
        with randomness.forked(ranks.device, config.seed), objects.data.own_state.kept():
            base = config.model.build_base(objects.data.spec).to(probe.device)
            _materialise_lazy_layers(replace(probe, model=base))
            scaling = find_scaling(with_callable_model(probe), base, config.allow)
    return ranks.from_main(scaling)


def _materialise_lazy_layers(probe: Probe) -> None:
    """Let lazy layers take their sizes from a first batch."""
    model = probe.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        batch = probe.batch()
        batch.inputs = cast_floats(batch.inputs, float_type(model))
        with keeping_modes(model), torch.no_grad():
            model.eval()
            probe.outputs(batch)


def users_code(config: Config) -> list[str]:
    """Name the groups that are the user's own code. A schedule's shape keeps no state."""
    has_scheduler = config.scheduler.has_own_scheduler()
    return [group for group in config.custom_options() if group != "scheduler" or has_scheduler]


def infer_plan(objects: Objects, stored: Plan | None = None) -> Plan:
    """Find out how the objects fit together. Every rank must call this, and all get rank 0's."""
    config, plan = objects.config, Plan()
    probe = objects.probe().with_moments()
    if holds_whole_model(config, objects.ranks):
        plan = make_plan(probe, stored, objects.frozen, config.optimizer, users_code(config))
    return objects.ranks.from_main(plan)


def check_objects(objects: Objects, *, resuming: bool = False) -> Preflight:
    """Run the checks before training. Every rank must call this, and all get rank 0's result."""
    settings, ranks = objects.config.trainer, objects.ranks
    probe, found = objects.probe().with_moments(), Preflight([], [])
    probe = probe.with_at_most(probe.affordable_examples)
    if not resuming:
        refuse_copying(probe)
        refuse_misspelt_hooks(objects.task, objects.config.allow)
        refuse_data_that_holds_the_model(
            probe, has_workers=has_workers(objects.config, objects.data)
        )
    if holds_whole_model(objects.config, ranks):
        if probe.device != ranks.device:
            warn_unless_it_runs(probe)
        found = preflight(probe, settings.monitor, settings.checks)
    found = ranks.from_main(found)
    refuse_misfits(probe, recomputes=settings.activation_checkpointing and settings.checks)
    return found


def plan_and_check(
    objects: Objects, stored: Plan | None, *, cached: bool = False
) -> tuple[Plan, Preflight]:
    """Infer the plan and check the objects, once for a sweep's trials that would find the same."""
    key = identity(objects.config) + repr(stored)
    known = plan_cache if cached else {}
    if key not in known:
        with trying(objects):
            plan = infer_plan(objects, stored)
            known[key] = plan, check_objects(objects.following(plan), resuming=stored is not None)
    return known[key]


def identity(config: Config, **further: Any) -> str:
    """Describe a config without the keys that change nothing in how its objects behave."""
    irrelevant: Any = {"trainer": {"clip_norm"}, **further}
    if not config.scheduler.has_own_scheduler():
        irrelevant["scheduler"] = True
    irrelevant["optimizer"] = {"lr"} if "optimizer" in config.custom_options() else True
    return repr(config.model_dump(exclude=irrelevant))


@contextmanager
def trying(objects: Objects) -> Iterator[None]:
    """Surround trials before training. Under fsdp the other ranks wait, and leave their cores."""
    threads = torch.get_num_threads()
    if objects.config.distributed.name == "fsdp":
        torch.set_num_threads(usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def typical_loss(objects: Objects) -> float:
    """Return the untrained model's loss, for the explosion guard, or 0 if that isn't needed."""
    config = objects.config
    if config.data.shuffle and config.trainer.batch_size >= TYPICAL_SIZE:
        return 0.0  # such a first batch is typical by itself
    if config.distributed.name == "fsdp" and not config.trainer.checks:
        return 0.0  # the model may be far too large for the CPU
    objects.data.own_state.rewind()  # so that it is the same with and without the checks
    with trying(objects):
        own = _typical_loss(objects.probe()) if holds_whole_model(config, objects.ranks) else 0.0
    return objects.ranks.from_main(own)


def _typical_loss(probe: Probe) -> float:
    with suppress(Exception), probe.sandbox(training=False):
        losses = [probe.mean_loss(batch).item() for batch in probe.batches(TYPICAL_SIZE)]
        return sum(losses) / len(losses) if math.isfinite(sum(losses)) else 0.0
    return 0.0


def schedule_inputs(config: Config, data: Data) -> ScheduleInputs:
    """Return the run's length, and what else a scheduler needs to know."""
    settings, sampler = config.trainer, training_sampler(config, data)
    steps_per_epoch = sampler.batches_per_epoch
    epoch_at: Callable[[int], int] = sampler.epoch_at
    total_steps = settings.max_steps or _steps_for_examples(config, data, sampler)
    if steps_per_epoch is None:
        if total_steps is None:
            what = "sampler never ends" if data.train_batches else "stream has no length"
            raise UsageError(f"The train {what}, so the run needs trainer.max_steps.")
        steps_per_epoch = math.ceil(total_steps / EPOCHS_WITHOUT_A_LENGTH)
        epoch_at = steps_per_epoch.__rfloordiv__
    total_steps = total_steps or sampler.start_of(settings.epochs)
    epoch_at(total_steps)  # a user's sampler is counted now, and not between its epochs
    config.scheduler.check_fits(config.optimizer.lr, total_steps)
    return ScheduleInputs(total_steps, steps_per_epoch, epoch_at, settings.chosen_monitor_mode())


def _steps_for_examples(config: Config, data: Data, sampler: BatchSampler) -> int | None:
    """Return the fewest updates that see trainer.max_examples or max_tokens, if one is set."""
    wanted = config.trainer.max_examples
    if tokens := config.trainer.max_tokens:
        if not (context := data.spec.encoding.get("context")):
            raise UsageError(
                "trainer.max_tokens needs data=text, whose examples have data.context tokens "
                "each. Use trainer.max_examples."
            )
        wanted = -(-tokens // context)
    if wanted is None:
        return None
    steps = first = sampler.origin.position
    while (missing := wanted - sampler.examples_before(steps)) > 0:
        steps += max(1, missing // sampler.batch_size)
    # A later epoch's batches may be larger.
    while steps > first and sampler.examples_before(steps - 1) >= wanted:
        steps -= 1
    return steps
