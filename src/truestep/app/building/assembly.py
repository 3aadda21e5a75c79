"""Putting the loop's parts together."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from truestep.app.building.build_optimizer import build_optimizer
from truestep.app.building.setup import Setup, total_steps
from truestep.app.config.checking import monitor_mode
from truestep.app.config.schema import Option
from truestep.app.job import is_launched
from truestep.contracts import Stateful
from truestep.engine.checkpoint import Checkpoints, Generators
from truestep.engine.ema import Ema
from truestep.engine.evaluation import Evaluator
from truestep.engine.history import Best, ExplosionGuard, History
from truestep.engine.loop import Trainer
from truestep.engine.pace import Pace
from truestep.engine.precision import Precision
from truestep.engine.replica import Replica
from truestep.engine.rewind import Rewind
from truestep.engine.schedule import SCHEDULES, Course, Schedule
from truestep.errors import UsageError
from truestep.models import adapt, onednn
from truestep.runs.checkpoints import CheckpointFiles
from truestep.signals import StopRequest


def distributed_mode(setup: Setup) -> str:
    name = setup.config.distributed.name
    return name if name != "auto" else "ddp" if setup.ranks.world_size > 1 else "single"


def assemble_trainer(
    setup: Setup,
    cleanup: ExitStack,
    stop: StopRequest,
    files: CheckpointFiles | None = None,
    describe: Callable[[], dict[str, Any]] = dict,
) -> Trainer:
    config, ranks, options = setup.config, setup.ranks, setup.config.trainer
    model = _replica(setup, cleanup)
    optimizer, optimizer_state = build_optimizer(config, model)
    loader = setup.loader("train", training=True)
    cleanup.callback(loader.close)
    steps_per_epoch, mode = loader.stream.batches_per_epoch, monitor_mode(config)
    course = Course(config.optimizer.lr, total_steps(config, setup.data), steps_per_epoch, mode)
    schedule = _schedule(setup, optimizer, course)
    precision = Precision(setup.precision, ranks.device)
    ema = None if options.ema_decay is None else Ema(model, options.ema_decay)
    history, best = History(), Best(options.monitor, mode, options.patience)
    guard = ExplosionGuard(options.diverge_factor, options.diverge_patience)
    generators = Generators(ranks, config.seed, history)
    if not ranks.is_main:
        generators.reseed()

    validation = None
    if "val" in setup.data.splits:
        validation = Evaluator("val", model, setup.task, setup.loader("val"), ema, stop)
        cleanup.callback(validation.loader.close)
    elif options.patience or config.scheduler.name == "plateau":
        raise UsageError("Early stopping and scheduler=plateau need data.val_fraction above 0.")

    # The order is that of loading: the schedule sets the rates after the optimizer is restored.
    registry: dict[str, Stateful] = {
        "model": model,
        "optimizer": optimizer_state,
        "scheduler": schedule,
        "scaler": precision,
        "loader": loader,
        "history": history,
        "best": best,
        "guard": guard,
        "generators": generators,
    }
    optional = {"ema": ema, "task": setup.task}
    registry |= {name: part for name, part in optional.items() if isinstance(part, Stateful)}
    buffer_names = {name for name, _ in model.bare.named_buffers(remove_duplicate=False)}
    may_retry = setup.precision == "fp16" or options.micro_batch_size == "auto"
    pace = Pace(
        course.total_steps,
        options.log_every,
        options.eval_every or steps_per_epoch,
        config.checkpoint.every_steps,
        config.checkpoint.every_minutes,
        options.max_minutes,
        ranks,
        stop,
    )
    return Trainer(
        model=model,
        task=setup.task,
        optimizer=optimizer,
        schedule=schedule,
        precision=precision,
        clip_norm=options.clip_norm,
        ema=ema,
        loader=loader,
        validation=validation,
        history=history,
        best=best,
        guard=guard,
        rewind=Rewind(model.bare, ranks.device, with_buffers=may_retry),
        pace=pace,
        checkpoints=Checkpoints(registry, describe, history, best, files, buffer_names),
    )


def _replica(setup: Setup, cleanup: ExitStack) -> Replica:
    options, mode = setup.config.trainer, distributed_mode(setup)
    cleanup.callback(adapt.undo, setup.model)  # a notebook's model goes back as it came
    if options.activation_checkpointing:
        adapt.checkpoint_activations(setup.model)
    if mode == "single" or not is_launched():
        model = Replica(setup.model, setup.ranks)
    else:
        from truestep.engine.parallel import REPLICAS  # FSDP takes a second to import

        model = REPLICAS[mode](setup.model, setup.ranks)
        adapt.freeze(model.bare, setup.config.model.freeze)  # on CUDA, its BatchNorms are new
    adapt.allow_lone_examples(model.bare)
    is_plain_fp32 = setup.precision == "fp32" and not options.compile
    if is_plain_fp32 and setup.ranks.device.type == "cpu" and onednn.suits_this_processor():
        onednn.speed_up_linear_layers(model.bare)
    if options.compile:
        # Static shapes, or the kernels would depend on which batch sizes this process has met.
        model.wrapped = torch.compile(model.wrapped, dynamic=False)  # type: ignore[assignment]
        cleanup.callback(torch.compiler.reset)
    return model


def _schedule(setup: Setup, optimizer: torch.optim.Optimizer, course: Course) -> Schedule:
    option = setup.config.scheduler
    settings = option.beyond(Option)
    if settings.get("cycle_momentum") and not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise UsageError("scheduler.cycle_momentum=true needs an optimizer that has momentum.")
    return SCHEDULES[option.name](optimizer, course, **settings)
