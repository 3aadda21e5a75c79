"""A run's model and task, rebuilt from a checkpoint alone: its folder or data may be gone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from truestep.config.schema import Config, parse_config
from truestep.data.spec import DataSpec
from truestep.distributed.ranks import Ranks
from truestep.errors import UsageError
from truestep.hooks import modules_of_task
from truestep.inference.trained_model import TrainedModel
from truestep.run.final_test import load_scored_state
from truestep.run.loaders import largest_evaluation_micro_batch
from truestep.run.run_code import warn_of_changes
from truestep.run.start import naming_changed_model
from truestep.storage.checkpoint_files import (
    find_checkpoint,
    folder_of,
    moment_of,
    read_run_checkpoint,
)
from truestep.storage.code.code_copy import CodeCopy, copy_behind, saved_code
from truestep.storage.code.differences import refuse_changed_paths
from truestep.storage.code.discovery import checkout_of
from truestep.storage.code.importing import running
from truestep.utils import randomness
from truestep.utils.devices import choose_device, global_switches
from truestep.utils.environment import usable_cores
from truestep.utils.user_code import working_in

# Takes the config and whether `fit` made it. It adds what the config can't rebuild, and returns
# the model to fill, if there is one.
Given = Callable[[Config, bool], nn.Module | None]


class SavedRun(NamedTuple):
    trained: TrainedModel
    config: Config
    checkpoint: dict[str, Any]


@contextmanager
def open_saved_run(
    run: Path,
    which: str | None,
    device_name: str,
    code: str = "current",
    given: Given | None = None,
) -> Iterator[SavedRun]:
    """`given` has the objects of a run that `fit` made."""
    file = find_checkpoint(run, which)
    checkpoint = read_run_checkpoint(file)
    folder = folder_of(file)
    if code == "saved":
        copy: CodeCopy | None = saved_code(folder or file, checkpoint["step"])
    else:
        copy = copy_behind(folder, checkpoint["step"]) if folder else None
    if checkpoint["from_python"] and given is None:
        raise UsageError(
            f"{run} was trained by truestep.fit, on objects that its config can't rebuild. "
            "In Python, truestep.load(folder, model=…) fills your model with its weights."
        )
    config, spec = parse_config(checkpoint["config"]), DataSpec.from_checkpoint(checkpoint)
    device = choose_device(device_name)
    way_back = "--code saved runs the copy"
    if given:
        way_back = f"the copy is in {copy.folder}" if copy else "go back to the code of then"
    began = Path(checkpoint["code_directory"] or ".")
    with (
        working_in(checkout_of(file, began, checkpoint["config"])),
        running(copy if code == "saved" else None),
        global_switches(device, config.trainer.deterministic),
        randomness.forked(device, config.seed),
    ):
        torch.set_num_threads(min(checkpoint["machine"]["threads"], usable_cores()))
        if copy and not checkpoint["from_python"]:
            warn_of_changes(copy, runs_saved=code == "saved", way_back=way_back)
        if copy and code == "saved":
            refuse_changed_paths(copy)
        model = given(config, checkpoint["from_python"]) if given else None
        if model is None:
            model, naming = config.model.build(spec), naming_changed_model(way_back)
        else:
            naming = naming_changed_model(
                "give one like it", "This is not the model that was trained"
            )
        task = config.task.build(spec, checkpoint["task_settings"])
        with naming:
            load_scored_state(checkpoint, model, task)
        for module in (model, *modules_of_task(task)):
            module.to(device)
        model.eval()
        batch_size = largest_evaluation_micro_batch(config, spec, Ranks(device))
        trained = TrainedModel(model, task, spec, device, batch_size, *moment_of(checkpoint))
        yield SavedRun(trained, config, checkpoint)
