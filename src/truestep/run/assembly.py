"""Putting a Trainer together from a run's objects, for a run or for the doctor's dry runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch.optim import Optimizer

from truestep.adapters.model_usage import examples_vary_in_shape
from truestep.adapters.probe import Probe
from truestep.config.schema import Config, parse_config
from truestep.data.spec import Data
from truestep.distributed.fixed_order import FixedOrder, FixedOrderZero
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import DataParallel, DataParallelZero, Replica
from truestep.doctor.data_checks import refuse_data_that_holds_the_model
from truestep.doctor.leak_checks import refuse_copying
from truestep.doctor.task_checks import (
    refuse_misfits,
    refuse_misspelt_hooks,
    try_after_update_on_shards,
)
from truestep.engine.averaging import Ema, ScheduleFree, is_schedule_free
from truestep.engine.evaluation import Average, Evaluator
from truestep.engine.history import Best, ExplosionGuard
from truestep.engine.loop import Trainer
from truestep.engine.optimizers import (
    ClosureUse,
    OptimizerSet,
    optimizer_of_phase,
    optimizers_in,
    parameters_of,
)
from truestep.engine.precision import Precision
from truestep.engine.schedule import Schedule
from truestep.errors import UsageError, listed
from truestep.models.batch_norm import allow_lone_examples, synchronise
from truestep.models.recompute import checkpoint_activations
from truestep.optim.mup_rates import scale_rates
from truestep.optim.schedulers import ScheduleInputs
from truestep.run import components
from truestep.run.components import Objects, schedule_inputs
from truestep.run.cut import synchronises_batch_norm
from truestep.run.guarantees import rehearse
from truestep.run.loaders import (
    ReplayProgress,
    evaluation_loader,
    has_workers,
    new_loader,
    training_sampler,
)
from truestep.task import modules_of_task, overrides, user_hooks
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.devices import choose_device, choose_threads
from truestep.utils.options import CustomOption
from truestep.utils.signals import StopRequest
from truestep.utils.user_code import working_in
from truestep.verify.guarantees import Verdict

NOT_ON_SHARDS = "which doesn't work on a share of the weights. Use distributed=ddp."


def build_trainer(
    objects: Objects, cleanup: ExitStack, stop: StopRequest, typical_loss: float = 0.0
) -> Trainer:
    """Build the Trainer. `cleanup` ends its workers, and undoes what was done to the model."""
    config, data, task, ranks = objects.config, objects.data, objects.task, objects.ranks
    settings, plan = config.trainer, objects.plan
    model = _wrap_model(objects, cleanup)
    optimizer = _build_optimizer(objects, model)
    scale_rates(optimizer, model, objects.scaling.weights, cleanup)
    length = schedule_inputs(config, data)
    if config.optimizer.is_ready() and not config.scheduler.has_own_scheduler():
        cleanup.enter_context(_keeping_rates(optimizer))
    schedule = build_schedule(config, optimizer, length)
    sampler = training_sampler(config, data)
    loader = new_loader(config, plan, task, data.splits["train"], sampler, ranks)
    loader.on_replay = ReplayProgress(ranks, stop)
    cleanup.callback(loader.close)
    ema = None if settings.ema_decay is None else Ema(model, settings.ema_decay)
    schedule_free = ScheduleFree(model, optimizer) if is_schedule_free(type(optimizer)) else None
    validation = _build_validation(objects, model, ema or schedule_free, cleanup, stop)
    if not validation and (settings.patience or schedule.interval == "evaluation"):
        raise UsageError(
            "Early stopping, scheduler=plateau and scheduler.interval=evaluation need a validation "
            "split. Give one, or set data.val_fraction above 0."
        )
    has_own_epochs = data.train_batches and not data.train_batches.is_endless
    if data.train_batches and not has_own_epochs and schedule.interval == "epoch":
        raise UsageError("scheduler.interval=epoch, but the train sampler never ends an epoch.")
    is_uneven = has_own_epochs or (sampler.origin.position and sampler.batches_per_epoch)
    eval_every = settings.eval_every or (None if is_uneven else length.steps_per_epoch)
    return Trainer(
        model=model,
        task=task,
        optimizer=optimizer,
        schedule=schedule,
        loader=loader,
        total_steps=length.total_steps,
        clip_norm=settings.clip_norm if plan.is_clipped else None,
        skip_spikes=settings.skip_spikes,
        precision=config.precision.build(ranks.device),
        ema=ema,
        schedule_free=schedule_free,
        closure_use=plan.closure_use,
        validation=validation,
        log_every=settings.log_every,
        eval_every=eval_every,
        best=Best(settings.monitor, length.monitor_mode, settings.patience),
        guard=ExplosionGuard(settings.diverge_factor, settings.diverge_patience, typical_loss),
        optimizer_is_configured=not config.optimizer.is_ready(),
        tokens_per_example=data.spec.encoding.get("context"),
        saves_attributes=not plan.is_built_in,
    )


def _wrap_model(objects: Objects, undo: ExitStack) -> Replica:
    """Wrap the model for this rank, with recomputation and compilation if they are asked for."""
    config, model, plan, ranks = objects.config, objects.model, objects.plan, objects.ranks
    if config.trainer.activation_checkpointing and not checkpoint_activations(model, undo):
        log.warning(
            "trainer.activation_checkpointing finds nothing to recompute, and saves no memory. "
            "Group the model's layers into blocks, in an nn.ModuleList or an nn.Sequential."
        )
    config.optimizer.lay_out(model)
    if synchronises_batch_norm(config, ranks) and (left := synchronise(model, undo)):
        log.warning(
            f"{listed(left, 4)}: SyncBatchNorm would drop this BatchNorm's own code, so each rank "
            "normalises its own slice there. trainer.virtual_ranks is the same on any ranks."
        )
    replica = _new_replica(objects)
    plan.adapt_replica(replica, objects.task, objects.data.own_state)
    replica.norm_factors = objects.scaling.norm_factors()
    allow_lone_examples(model, undo)
    if config.trainer.compile:
        _compile(objects, replica, undo)
    return replica


def _new_replica(objects: Objects) -> Replica:
    config, plan, task, ranks = objects.config, objects.plan, objects.task, objects.ranks
    mode = config.distributed.mode(ranks.world_size)
    common = objects.model, ranks, plan.kept_in_eval
    if mode == "fsdp":
        from truestep.distributed.fsdp import FullySharded  # FSDP takes a second to import

        is_bf16 = config.precision.format_on(ranks.device) == "bf16"
        replica = FullySharded(*common, plan.fsdp_units, gathers_bf16=is_bf16)
        for module in modules_of_task(task):
            module.to(ranks.device)
        try_after_update_on_shards(objects.probe(ranks.device))
        return replica
    # Such code may hold on to a gradient while the next one is computed.
    hooks = {"phases", "before_step", "after_update"}.intersection(user_hooks(task))
    reuses_gradients = not hooks and "optimizer" not in config.custom_options()
    if parts := config.trainer.virtual_ranks:
        return (FixedOrderZero if mode == "zero" else FixedOrder)(*common, reuses_gradients, parts)
    if mode == "single":
        return Replica(*common)
    return (DataParallelZero if mode == "zero" else DataParallel)(*common, reuses_gradients)


def _compile(objects: Objects, replica: Replica, undo: ExitStack) -> None:
    """Compile for each shape of a batch or, if the examples have many lengths, once for all."""
    probe = objects.probe(replica.ranks.device)
    dynamic = not replica.is_sharded and examples_vary_in_shape(probe)
    replica.compile(undo, dynamic=dynamic)
    if dynamic:  # the first batch chooses the kernels, so a resumed run needs the same one
        precision = Precision(objects.config.precision.format_on(probe.device), probe.device)
        with ExitStack() as trial:
            trial.enter_context(objects.data.own_state.kept())
            trial.enter_context(probe.sandbox(training=True))
            trial.enter_context(objects.config.trainer.switches(probe.device))  # as in training
            trial.enter_context(precision.autocast())
            probe.with_moments().outputs(probe.batch())


def _build_optimizer(objects: Objects, model: Replica) -> Optimizer:
    """Build the optimizer, and raise if it doesn't work with the rest of the run."""
    config, task, plan = objects.config, objects.task, objects.plan
    if plan.closure_use and (model.is_sharded or model.shards_optimizer):
        raise UsageError(f"{config.optimizer.label} needs a closure, {NOT_ON_SHARDS}")
    optimizer = config.optimizer.build(model)
    members = optimizers_in(optimizer)
    kinds = [type(model.local_optimizer(one)) for one in members]
    name, schedule_free = kinds[0].__name__, any(map(is_schedule_free, kinds))
    if schedule_free and (model.is_sharded or model.shards_optimizer):
        raise UsageError(f"{name} switches all weights for evaluation, {NOT_ON_SHARDS}")
    if model.is_sharded and any(issubclass(kind, torch.optim.Muon) for kind in kinds):
        raise UsageError(
            "Muon needs whole matrices, which distributed=fsdp splits. Use zero or ddp."
        )
    if isinstance(optimizer, OptimizerSet) and (schedule_free or plan.closure_use):
        raise UsageError(
            "An optimizer that needs a closure, or has train() and eval(), must be the only one. "
            "Give it all parameters, in groups."
        )
    if plan.closure_use is ClosureUse.UNSUPPORTED:
        raise UsageError(
            f"{name}.step fails, and the loop calls nothing else. Give it a "
            "step(closure) that calls first_step, the closure and second_step."
        )
    if schedule_free and config.trainer.ema_decay is not None:
        raise UsageError(
            f"{name} has weights of its own for evaluation, and so has trainer.ema_decay. "
            "Leave one out."
        )
    if overrides(task, "phases") and (schedule_free or issubclass(kinds[0], torch.optim.LBFGS)):
        raise UsageError(
            f"{name} keeps one history for all weights, which the task's phases would mix up. "
            "Use an optimizer with state for each weight, such as Adam or SGD."
        )
    if isinstance(optimizer, OptimizerSet):  # a phase without one may come late in the run
        for moment in objects.probe(model.ranks.device).with_moments().moments:
            optimizer_of_phase(optimizer, moment.phase.name)
    held = set(parameters_of(optimizer))
    if idle := [name for name, weight in model.trainable.items() if weight not in held]:
        log.warning(
            f"The optimizer doesn't hold {listed(idle, 4)}, so that is never trained. "
            "If it shouldn't be, freeze it, which also saves its gradient."
        )
    return optimizer


@contextmanager
def _keeping_rates(optimizer: Optimizer) -> Iterator[None]:
    """Take truestep's schedule out of a user's optimizer again, or it would steer the next run."""
    before = [(group, dict(group)) for group in optimizer.param_groups]
    try:
        yield
    finally:
        for group, as_given in before:
            if "initial_lr" in group.keys() - as_given.keys():
                del group["initial_lr"]
                group["lr"] = as_given["lr"]


def build_schedule(config: Config, optimizer: Optimizer, length: ScheduleInputs) -> Schedule:
    first = optimizer.param_groups[0]
    peak = config.optimizer.rate()
    peak = float(first.get("lr") or 0.0) if peak is None else peak
    config.scheduler.check_fits(peak, length.total_steps)
    schedule = config.scheduler.build(optimizer, replace(length, peak_lr=peak))
    if not config.optimizer.is_recipe():
        schedule.first_scale = first["lr_scale"]
    if schedule.needs_score and config.trainer.monitor is None:
        raise UsageError(f"{config.scheduler.label} goes by a score, but trainer.monitor is null.")
    return schedule


def _build_validation(
    objects: Objects, model: Replica, average: Average | None, cleanup: ExitStack, stop: StopRequest
) -> Evaluator | None:
    """Build the evaluator of all validation sets, if there are any."""
    config, data, task, plan = objects.config, objects.data, objects.task, objects.plan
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
        loaders[name] = evaluation_loader(config, plan, task, data.splits[name], model.ranks)
        cleanup.callback(loaders[name].close)
    return Evaluator(names[0], model, task, loaders.pop(names[0], None), average, stop, loaders)


def set_threads(objects: Objects, cores: int | None = None, earlier: int | None = None) -> None:
    """Use trainer.threads, or as many as suit the model, the `cores` and an `earlier` start."""
    threads = objects.config.trainer.threads
    if threads == "auto":
        work = objects.plan.work if objects.ranks.device.type == "cpu" else None
        threads = choose_threads(work, cores, earlier)
    torch.set_num_threads(threads)


class DryRun:
    """Builds probes and trainers for the doctor. They train at the peak rate from the start."""

    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        if config.resume:
            raise UsageError("resume= is for train. To look at a run's weights, use init_from=.")
        plain = config.plain()
        plain |= {"scheduler": "constant", "distributed": "single"}
        plain["trainer"] |= {"compile": False, "ema_decay": None, "patience": None}
        self.config = parse_config(plain)
        self.config.check_launch(1)
        self.config.check_paths()
        self._ranks = Ranks(choose_device(config.device))
        cleanup.enter_context(working_in(Path.cwd()))
        cleanup.enter_context(config.trainer.switches(self._ranks.device))
        cleanup.enter_context(randomness.forked(self._ranks.device))

    @cached_property
    def data(self) -> Data:
        return components.load_data(self.config)

    def _objects(self, data: Data) -> Objects:
        objects = components.build_objects(self.config, data, self._ranks, ExitStack())
        return objects.following(components.infer_plan(objects))

    def new_probe(self) -> Probe:
        probe = self._objects(self.data).probe().with_moments()
        refuse_copying(probe)
        refuse_misspelt_hooks(probe.task, self.config.allow)
        refuse_data_that_holds_the_model(probe, has_workers=has_workers(self.config, self.data))
        return probe

    def rehearse(self) -> Verdict:
        """Run all of the rehearsal, whatever it costs."""
        objects = self._objects(self.data)
        set_threads(objects)
        return rehearse(objects, has_budget=False)

    @contextmanager
    def new_trainer(self) -> Iterator[Trainer]:
        # The user's own data is made again, since that too may differ between two runs.
        is_users = isinstance(self.config.data, CustomOption)
        objects = self._objects(components.load_data(self.config) if is_users else self.data)
        recomputes = self.config.trainer.activation_checkpointing
        refuse_misfits(objects.probe().with_moments(), recomputes=recomputes)
        set_threads(objects)
        with ExitStack() as cleanup:
            yield build_trainer(objects, cleanup, StopRequest())
