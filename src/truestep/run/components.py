"""The steps from a config to a Trainer that are more than one option's own `build`."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.adapters.inputs import calibrate
from truestep.adapters.model_usage import self_contained_layers
from truestep.adapters.probe import TYPICAL_SIZE, Probe
from truestep.config.schema import Config
from truestep.data.examples import with_casts
from truestep.data.labels import balance
from truestep.data.spec import Caution, Data, DataSpec
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import REPLICAS, Replica
from truestep.doctor.gradient_checks import refuse_unsound_recomputation
from truestep.doctor.task_checks import (
    refuse_misfits,
    refuse_under_fsdp,
    try_after_update_on_shards,
    warn_unless_it_runs,
)
from truestep.engine.averaging import Ema, ScheduleFree, has_modes
from truestep.engine.evaluation import Average, Evaluator
from truestep.engine.history import Best, ExplosionGuard
from truestep.engine.loop import Trainer
from truestep.errors import UsageError, listed
from truestep.hooks import hooks_of, modules_of_task
from truestep.models.batch_norm import allow_lone_examples, synchronise
from truestep.models.initial_weights import load_initial_weights
from truestep.models.model_config import freeze
from truestep.models.recompute import checkpoint_activations
from truestep.optim.schedulers import TrainingPlan
from truestep.run.loaders import (
    evaluation_loader,
    largest_micro_batch,
    training_loader,
    training_sampler,
)
from truestep.storage.state_dicts import parameter_digests
from truestep.task import Task
from truestep.utils import randomness
from truestep.utils.modules import restore_modes
from truestep.utils.options import CustomOption
from truestep.utils.randomness import CPU
from truestep.utils.signals import StopRequest

log = logging.getLogger(__name__)

FEWEST_COMPARED = 4
EPOCHS_WITHOUT_A_LENGTH = 10  # for what is done once an epoch, such as evaluating

data_cache: dict[str, Data] = {}  # the last trial's data, which a sweep's next one may share


def load_data(config: Config, stored: DataSpec | None = None, *, cached: bool = False) -> Data:
    """`stored` is how the run read its data when it began."""
    request = config.task.data_request(stored)
    config.data.check_paths()
    times = [Path(path).stat().st_mtime_ns for path in config.data.paths().values()]
    key = repr((config.data, request, times))
    if key in data_cache:
        return data_cache[key]
    data_cache.clear()
    data = config.data.load(request)
    train = data.splits["train"]
    data.spec.describe_inputs(train.fetch(torch.arange(min(2, len(train))), 0))
    data.spec.rules = request.rules
    sampling = config.data.sampling()
    if sampling.folds:
        data.notes.append(f"validating on fold {sampling.fold}, of 0 to {sampling.folds - 1}")
    if sampling.sampler:
        balance(data, request.ignore_index, shuffles=config.data.shuffle)
        if getattr(config.task, "class_weights", None) == "balanced":
            evidence = "With data.sampler=balanced too, rare classes are favoured twice."
            data.cautions.append(Caution("task.class_weights", evidence, "Choose one of the two."))
    if stored:
        data.spec.loss_usage, data.spec.collates_whole = stored.loss_usage, stored.collates_whole
        data = with_casts(data, stored.casts)
    if cached and not isinstance(config.data, CustomOption):  # a user's Dataset may carry state
        data_cache[key] = data
    return data


def new_model(config: Config, spec: DataSpec, ranks: Ranks) -> nn.Module:
    """As the run's own was when it was built."""
    with randomness.forked(ranks.device, config.seed):
        return config.model.build(spec)


def constructed_weights(config: Config, spec: DataSpec, ranks: Ranks) -> dict[str, str]:
    """Digests from a model of its own, so that a weight that differs each time stays in."""
    if not config.checkpoint.trainable_only or (_is_sharded(config) and not ranks.is_main):
        return {}
    return parameter_digests(new_model(config, spec, ranks))


def prepare(
    config: Config,
    data: Data,
    model: nn.Module,
    task: Task,
    ranks: Ranks,
    undo: ExitStack,
    *,
    resuming: bool = False,
) -> Probe:
    """Put the model on the device with its first weights, and find out how the parts fit.

    One that is to be sharded stays on the CPU. `undo` gives a notebook's model back as it came.
    """
    undo.callback(restore_modes, model, {module: module.training for module in model.modules()})
    device = CPU if _is_sharded(config) else ranks.device
    config.model.lay_out(model, ranks.device)
    for module in (model, *modules_of_task(task)):
        module.to(device)
    batch_size = config.trainer.batch_size
    probe = Probe(model, task, data, device, largest_micro_batch(config, batch_size, ranks))
    probe.total_steps = training_plan(config, data).total_steps
    probe.splits_batches = probe.largest_micro_batch < batch_size
    probe.has_micro_batches = probe.largest_micro_batch < math.ceil(batch_size / ranks.world_size)
    probe.has_virtual_ranks = config.trainer.virtual_ranks is not None
    if task.compares_examples:  # its loss never sees a micro-batch, and may fail on one example
        probe.largest_micro_batch = max(probe.largest_micro_batch, min(batch_size, FEWEST_COMPARED))
    probe.uses_ddp = config.distributed.mode(ranks.world_size) in ("ddp", "zero")
    probe.materialise_lazy_layers()
    if config.init_from and not resuming:
        labels = data.spec.labels
        load_initial_weights(model, Path(config.init_from), labels, partial=config.init_partial)
    probe.kept_in_eval = freeze(model, config.model.freeze, undo)
    probe.find_phases()
    if not resuming:  # else its checkpoint has the answers
        calibrate(probe, is_users_model=isinstance(config.model, CustomOption))
    probe.find_moving_weights()
    return probe


def _is_sharded(config: Config) -> bool:
    return config.distributed.name == "fsdp"


def typical_loss(config: Config, probe: Probe) -> float:
    """For the explosion guard. A first batch that is large and shuffled is typical by itself."""
    if config.data.shuffle and config.trainer.batch_size >= TYPICAL_SIZE:
        return 0.0
    return probe.typical_loss()


def replicate(config: Config, probe: Probe, ranks: Ranks, undo: ExitStack) -> Replica:
    """The model as this rank trains it."""
    if config.trainer.activation_checkpointing:
        if config.trainer.checks:
            refuse_unsound_recomputation(probe)
        if not checkpoint_activations(probe.model, undo):
            log.warning(
                "trainer.activation_checkpointing finds nothing to recompute, and saves no memory. "
                "Group the model's layers into blocks, in an nn.ModuleList or an nn.Sequential."
            )
    refuse_misfits(probe)
    config.optimizer.lay_out(probe.model)
    mode = config.distributed.mode(ranks.world_size)
    # SyncBatchNorm has no CPU kernel, and a virtual rank normalises its own part.
    can_synchronise = ranks.device.type != "cpu" and not probe.has_virtual_ranks
    layers = _layers_to_shard(probe, ranks) if mode == "fsdp" else []
    if mode != "single" and config.distributed.sync_batch_norm and can_synchronise:
        _synchronise_batch_norm(probe.model, undo)
    if mode == "fsdp":
        replica = _shard(probe, ranks, layers)
    else:
        replica = REPLICAS[mode](probe.model, ranks, probe.kept_in_eval)
    replica.moving_weights = [replica.module.get_parameter(name) for name in probe.moving_weights]
    allow_lone_examples(replica.module, undo)
    if config.trainer.compile:
        replica.compile(undo)
    return replica


def _layers_to_shard(probe: Probe, ranks: Ranks) -> list[str]:
    refuse_under_fsdp(probe)
    if not ranks.is_main:
        return ranks.from_main([])
    if probe.device != ranks.device:
        warn_unless_it_runs(probe)
    return ranks.from_main(self_contained_layers(probe))


def _shard(probe: Probe, ranks: Ranks, layers: list[str]) -> Replica:
    from truestep.distributed.fsdp import FullySharded  # FSDP takes a second to import

    replica = FullySharded(probe.model, ranks, probe.kept_in_eval, layers)
    for module in modules_of_task(probe.task):
        module.to(ranks.device)
    probe.device = ranks.device
    probe.find_phases()  # the earlier ones would keep the whole weights alive
    try_after_update_on_shards(probe)
    return replica


def _synchronise_batch_norm(model: nn.Module, undo: ExitStack) -> None:
    if left := synchronise(model, undo):
        log.warning(
            f"{listed(left, 4)}: SyncBatchNorm would drop this BatchNorm's own code, so each rank "
            "normalises its own slice there. trainer.virtual_ranks is the same on any ranks."
        )


def build_trainer(
    config: Config,
    data: Data,
    model: Replica,
    task: Task,
    optimizer: Optimizer,
    cleanup: ExitStack,
    stop: StopRequest,
    typical_loss: float = 0.0,
) -> Trainer:
    settings, plan = config.trainer, training_plan(config, data)
    loader = training_loader(config, data, task, model.ranks, stop)
    cleanup.callback(loader.close)
    ema = None if settings.ema_decay is None else Ema(model, settings.ema_decay)
    schedule_free = ScheduleFree(model, optimizer) if has_modes(type(optimizer)) else None
    _refuse_misfit_optimizer(optimizer, task, ema)
    validation = _validation(config, data, model, task, ema or schedule_free, cleanup, stop)
    if not validation and (settings.patience or config.scheduler.name == "plateau"):
        raise UsageError("Early stopping and scheduler=plateau need data.val_fraction above 0.")
    return Trainer(
        model=model,
        task=task,
        optimizer=optimizer,
        schedule=config.scheduler.build(optimizer, plan),
        loader=loader,
        total_steps=plan.total_steps,
        clip_norm=settings.clip_norm,
        precision=config.precision.build(model.ranks.device),
        ema=ema,
        schedule_free=schedule_free,
        closure_use=config.optimizer.closure_use(model),
        validation=validation,
        log_every=settings.log_every,
        eval_every=settings.eval_every or plan.steps_per_epoch,
        best=Best(settings.monitor, plan.monitor_mode, settings.patience),
        guard=ExplosionGuard(settings.diverge_factor, settings.diverge_patience, typical_loss),
        optimizer_settings=config.optimizer.own_keys(),
        tokens_per_example=data.spec.encoding.get("context"),
    )


def _validation(
    config: Config,
    data: Data,
    model: Replica,
    task: Task,
    average: Average | None,
    cleanup: ExitStack,
    stop: StopRequest,
) -> Evaluator | None:
    names, monitor = data.validation_sets(), config.trainer.monitor
    if not names:
        return None
    if monitor and monitor.partition("/")[0] not in names:
        raise UsageError(
            f"trainer.monitor={monitor} is not measured in this run, whose validation sets are "
            f"{listed(names)}."
        )
    loaders = {}
    for name in names[1:] if data.val_is_pooled else names:
        loaders[name] = evaluation_loader(config, data.spec, task, data.splits[name], model.ranks)
        cleanup.callback(loaders[name].close)
    return Evaluator(names[0], model, task, loaders.pop(names[0], None), average, stop, loaders)


def _refuse_misfit_optimizer(optimizer: Optimizer, task: Task, ema: Ema | None) -> None:
    name, is_schedule_free = type(optimizer).__name__, has_modes(type(optimizer))
    if is_schedule_free and ema:
        raise UsageError(
            f"{name} has weights of its own for evaluation, and so has trainer.ema_decay. "
            "Leave one out."
        )
    if hooks_of(task).phases and (is_schedule_free or isinstance(optimizer, torch.optim.LBFGS)):
        raise UsageError(
            f"{name} keeps one history for all weights, which the task's phases would mix up. "
            "Use an optimizer with state for each weight, such as Adam or SGD."
        )


def training_plan(config: Config, data: Data) -> TrainingPlan:
    settings, lr = config.trainer, config.optimizer.lr
    steps_per_epoch = training_sampler(config, data).batches_per_epoch
    if steps_per_epoch is None:
        if settings.max_steps is None:
            raise UsageError("The train stream has no length, so the run needs trainer.max_steps.")
        steps_per_epoch = math.ceil(settings.max_steps / EPOCHS_WITHOUT_A_LENGTH)
    total_steps = settings.max_steps or settings.epochs * steps_per_epoch
    config.scheduler.check_fits(lr, total_steps)
    return TrainingPlan(lr, total_steps, steps_per_epoch, settings.chosen_monitor_mode())
