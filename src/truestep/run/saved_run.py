"""A run's model and task, rebuilt from a checkpoint alone: its folder or data may be gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep import randomness
from truestep.config.schema import Config, parse_config
from truestep.data.spec import DataSpec
from truestep.engine.hardware import choose_device, global_switches
from truestep.engine.ranks import Ranks
from truestep.environment import usable_cores
from truestep.errors import UsageError
from truestep.hooks import modules_of_task
from truestep.inference.trained_model import TrainedModel
from truestep.run.components import largest_evaluation_pass
from truestep.run.final_test import load_scored_state
from truestep.storage.checkpoint_files import find_checkpoint, moment_of, read_run_checkpoint
from truestep.user_code import working_in


class SavedRun(NamedTuple):
    trained: TrainedModel
    config: Config
    checkpoint: dict[str, Any]


@contextmanager
def open_saved_run(run: Path, which: str | None, device_name: str) -> Iterator[SavedRun]:
    checkpoint = read_run_checkpoint(find_checkpoint(run, which))
    if checkpoint["from_python"]:
        raise UsageError(
            f"{run} was trained by truestep.fit, on objects that its config can't rebuild. "
            "Load the checkpoint's model_state_dict into your model instead."
        )
    config, spec = parse_config(checkpoint["config"]), DataSpec.from_checkpoint(checkpoint)
    device = choose_device(device_name)
    with (
        working_in(Path(checkpoint["code_directory"] or ".")),
        global_switches(device, config.trainer.deterministic),
        randomness.forked(device, config.seed),
    ):
        torch.set_num_threads(min(checkpoint["machine"]["threads"], usable_cores()))
        model = config.model.build(spec)
        task = config.task.build(spec, checkpoint["task_settings"])
        try:
            load_scored_state(checkpoint, model, task)
        except RuntimeError as error:
            raise UsageError(f"The model's code has changed since this run. {error}") from None
        for module in (model, *modules_of_task(task)):
            module.to(device)
        model.eval()
        batch_size = largest_evaluation_pass(config, Ranks(device))
        trained = TrainedModel(model, task, spec, device, batch_size, *moment_of(checkpoint))
        yield SavedRun(trained, config, checkpoint)
