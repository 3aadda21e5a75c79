"""The steps from a config to checked objects: data, model and task, plan, and checks."""

import logging
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep.adapters.make_plan import make_plan
from truestep.adapters.plan import Plan
from truestep.adapters.probe import TYPICAL_SIZE, Probe, Setup
from truestep.config.schema import Config
from truestep.data.examples import cast_floats
from truestep.data.labels import balance
from truestep.data.spec import Caution, Data, DataSpec, describe_inputs
from truestep.distributed.ranks import Ranks
from truestep.doctor.gradient_checks import refuse_unsound_recomputation
from truestep.doctor.leak_checks import refuse_copying
from truestep.doctor.preflight import Preflight, preflight
from truestep.doctor.task_checks import (
    refuse_helpers_named_like_hooks,
    refuse_under_fsdp,
    refuse_unsplittable,
    warn_unless_it_runs,
)
from truestep.errors import UsageError
from truestep.models.initial_weights import load_initial_weights
from truestep.models.model_config import freeze
from truestep.optim.schedulers import TrainingPlan
from truestep.run.loaders import (
    largest_micro_batch,
    training_sampler,
)
from truestep.storage.state_dicts import parameter_digests
from truestep.task import Task, modules_of_task, refuse_misused_hooks
from truestep.utils import randomness
from truestep.utils.modules import float_type, restore_modes
from truestep.utils.options import CustomOption
from truestep.utils.randomness import CPU

log = logging.getLogger(__name__)

FEWEST_COMPARED = 4
EPOCHS_WITHOUT_A_LENGTH = 10  # for what is done once an epoch, such as evaluating

data_cache: dict[str, Data] = {}  # the last trial's data, which a sweep's next one may share


def load_data(config: Config, stored: DataSpec | None = None, *, cached: bool = False) -> Data:
    """Read the data. `stored` is how a saved run read it when it began."""
    request = config.task.data_request(stored)
    config.data.check_paths()
    times = [Path(path).stat().st_mtime_ns for path in config.data.paths().values()]
    key = repr((config.data, request, times))
    if key in data_cache:
        return data_cache[key]
    data_cache.clear()
    data = config.data.load(request)
    data.spec.inputs = describe_inputs(data.splits["train"])
    data.spec.rules = request.rules
    sampling = config.data.sampling()
    if sampling.folds:
        data.notes.append(f"validating on fold {sampling.fold}, of 0 to {sampling.folds - 1}")
    if sampling.sampler:
        balance(data, request.ignore_index, shuffles=config.data.shuffle)
        if getattr(config.task, "class_weights", None) == "balanced":
            evidence = "With data.sampler=balanced too, rare classes are favoured twice."
            data.cautions.append(Caution("task.class_weights", evidence, "Choose one of the two."))
    if cached and not isinstance(config.data, CustomOption):  # a user's Dataset may carry state
        data_cache[key] = data
    return data


def new_model(config: Config, spec: DataSpec, ranks: Ranks) -> nn.Module:
    """Build another model, with the weights that the run's own had at first."""
    with randomness.forked(ranks.device, config.seed):
        return config.model.build(spec)


def constructed_weights(config: Config, spec: DataSpec, ranks: Ranks) -> dict[str, str]:
    """Digest a fresh model's weights, which a trainable-only checkpoint may omit if frozen.

    The model is built for this alone, so that a weight that differs each time stays in.
    """
    if not config.checkpoint.trainable_only or (not _holds_whole_model(config, ranks)):
        return {}
    return parameter_digests(new_model(config, spec, ranks))


def _holds_whole_model(config: Config, ranks: Ranks) -> bool:
    """Return whether this rank may try the model. Under fsdp, only rank 0 has room for that."""
    return ranks.is_main or config.distributed.name != "fsdp"


@dataclass(frozen=True)
class Objects:
    """A run's data, model and task, as the config builds them."""

    data: Data
    model: nn.Module
    task: Task
    task_settings: dict[str, Any]
    device: torch.device  # of the model; one that is to be sharded waits on the CPU
    frozen: dict[str, bool]  # the parameters in model.freeze, and whether each was trainable

    def following(self, plan: Plan) -> "Objects":
        return replace(self, data=plan.adapt_data(self.data), task=plan.adapt_task(self.task))


def build_objects(
    config: Config, data: Data, ranks: Ranks, undo: ExitStack, *, resuming: bool = False
) -> Objects:
    """Build the model and the task from the seed. `undo` gives `fit`'s model back as it came."""
    data = config.debug.restrict(data, config.trainer.batch_size, config.seed)
    task_settings = config.task.settings(data)
    randomness.seed_all(config.seed, ranks.device)
    model = config.model.build(data.spec)
    task = config.task.build(data.spec, task_settings)
    refuse_misused_hooks(task)

    undo.callback(restore_modes, model, {module: module.training for module in model.modules()})
    device = CPU if config.distributed.name == "fsdp" else ranks.device
    config.model.lay_out(model, ranks.device)
    for module in (model, *modules_of_task(task)):
        module.to(device)
    probe = Probe(model, task, data, device, _setup(config, data, task, ranks))
    _materialise_lazy_layers(probe)
    if config.init_from and not resuming:
        labels = data.spec.labels
        load_initial_weights(model, Path(config.init_from), labels, partial=config.init_partial)
    frozen = freeze(model, config.model.freeze, undo)
    refuse_helpers_named_like_hooks(probe)
    return Objects(data, model, task, task_settings, device, frozen)


def _materialise_lazy_layers(probe: Probe) -> None:
    """Let lazy layers take their sizes from a first batch."""
    model = probe.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        modes = {module: module.training for module in model.modules()}
        model.eval()
        batch = probe.batch()
        batch.inputs = cast_floats(batch.inputs, float_type(model))
        with torch.no_grad():
            probe.outputs(batch)
        restore_modes(model, modes)


def _setup(config: Config, data: Data, task: Task, ranks: Ranks) -> Setup:
    batch_size = config.trainer.batch_size
    largest = largest_micro_batch(config, batch_size, ranks)
    # A loss that compares examples never sees a micro-batch, and may fail on one example.
    fewest = min(batch_size, FEWEST_COMPARED) if task.compares_examples else 1
    return Setup(
        total_steps=training_plan(config, data).total_steps,
        mode=config.distributed.mode(ranks.world_size),
        largest_micro_batch=max(largest, fewest),
        splits_batches=largest < batch_size,
        has_micro_batches=largest < math.ceil(batch_size / ranks.world_size),
        has_virtual_ranks=config.trainer.virtual_ranks is not None,
    )


def new_probe(config: Config, objects: Objects, plan: Plan, ranks: Ranks) -> Probe:
    """Return a probe of objects that follow `plan`. Don't keep it: it holds unsharded weights."""
    setup = _setup(config, objects.data, objects.task, ranks)
    probe = Probe(objects.model, objects.task, objects.data, objects.device, setup, plan)
    return probe.with_moments()


def infer_plan(config: Config, objects: Objects, ranks: Ranks, stored: Plan | None = None) -> Plan:
    """Find out how the objects fit together. Every rank must call this, and all get rank 0's."""
    probe, plan = new_probe(config, objects, Plan(), ranks), Plan()
    if _holds_whole_model(config, ranks):
        plan = make_plan(
            probe,
            stored,
            frozen=objects.frozen,
            optimizer=config.optimizer,
            is_users_model=isinstance(config.model, CustomOption),
        )
    return ranks.from_main(plan)


def check_objects(
    config: Config, objects: Objects, plan: Plan, ranks: Ranks, *, resuming: bool = False
) -> Preflight:
    """Run the checks before training. Every rank must call this, and all get rank 0's result."""
    probe, found = new_probe(config, objects, plan, ranks), Preflight([], [])
    if not resuming:
        refuse_copying(probe)
    if _holds_whole_model(config, ranks):
        if probe.device != ranks.device:
            warn_unless_it_runs(probe)
        found = preflight(probe, config.trainer.monitor, config.trainer.checks)
    found = ranks.from_main(found)
    refuse_misfits(config, probe)
    return found


def refuse_misfits(config: Config, probe: Probe) -> None:
    """Raise if the objects can't be trained in the way that the config asks for."""
    if config.trainer.activation_checkpointing and config.trainer.checks:
        refuse_unsound_recomputation(probe)
    refuse_unsplittable(probe)
    if probe.setup.mode == "fsdp":
        refuse_under_fsdp(probe)


def typical_loss(config: Config, objects: Objects, plan: Plan, ranks: Ranks) -> float:
    """Return the untrained model's loss, for the explosion guard, or 0 if that isn't needed."""
    if config.data.shuffle and config.trainer.batch_size >= TYPICAL_SIZE:
        return 0.0  # such a first batch is typical by itself
    probe = new_probe(config, objects, plan, ranks)
    with suppress(Exception), probe.sandbox(training=False):
        losses = [probe.mean_loss(batch).item() for batch in probe.batches(TYPICAL_SIZE)]
        return sum(losses) / len(losses) if math.isfinite(sum(losses)) else 0.0
    return 0.0


def training_plan(config: Config, data: Data) -> TrainingPlan:
    """Return the run's length, and what else a scheduler needs to know."""
    settings, lr = config.trainer, config.optimizer.lr
    steps_per_epoch = training_sampler(config, data).batches_per_epoch
    if steps_per_epoch is None:
        if settings.max_steps is None:
            raise UsageError("The train stream has no length, so the run needs trainer.max_steps.")
        steps_per_epoch = math.ceil(settings.max_steps / EPOCHS_WITHOUT_A_LENGTH)
    total_steps = settings.max_steps or settings.epochs * steps_per_epoch
    config.scheduler.check_fits(lr, total_steps)
    return TrainingPlan(lr, total_steps, steps_per_epoch, settings.chosen_monitor_mode())
