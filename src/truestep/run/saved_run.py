"""A run's model and task, rebuilt from a checkpoint alone: its folder or data may be gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep import randomness
from truestep.config.schema import Config, parse_config
from truestep.contracts import Stateful
from truestep.data.spec import DataSpec
from truestep.engine.hardware import choose_device, global_switches
from truestep.engine.ranks import Ranks
from truestep.environment import usable_cores
from truestep.errors import UsageError
from truestep.inference.trained_model import TrainedModel
from truestep.run.components import largest_evaluation_pass
from truestep.storage.checkpoint_files import find_checkpoint, read_run_checkpoint, scored_weights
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
        try:
            model.load_state_dict(scored_weights(checkpoint))
        except RuntimeError as error:
            raise UsageError(f"The model's code has changed since this run. {error}") from None
        task = config.task.build(spec, checkpoint["task_settings"])
        if isinstance(task, Stateful) and "task_state_dict" in checkpoint:
            task.load_state_dict(checkpoint["task_state_dict"])
        if isinstance(task, torch.nn.Module):
            task.to(device)
        model.to(device)
        model.eval()
        batch_size = largest_evaluation_pass(config, Ranks(device))
        yield SavedRun(TrainedModel(model, task, spec, device, batch_size), config, checkpoint)
