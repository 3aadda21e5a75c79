"""A run's model and task, rebuilt from a checkpoint alone, and what `truestep.load` returns."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from truestep.adapters.plan import Plan
from truestep.config.schema import Config, parse_config
from truestep.data.samplers import Examples
from truestep.data.spec import DataSpec
from truestep.data.user_dataset import CustomDataConfig
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
from truestep.engine.attributes import SavedAttributes
from truestep.engine.evaluation import Evaluator
from truestep.errors import UsageError
from truestep.inference.exporters import WRITERS, export_model, export_pretrained
from truestep.inference.inputs import examples_to_score, predict_for
from truestep.inference.trained_model import TrainedModel
from truestep.models.mup import Scaling
from truestep.run.components import new_model
from truestep.run.finish import load_scored_state
from truestep.run.given_objects import describe, differs_from_known, give
from truestep.run.loaders import evaluation_loader, largest_evaluation_micro_batch
from truestep.run.run_code import refuse_changed_code, warn_of_own_edits
from truestep.storage.checkpoint_files import (
    find_checkpoint,
    folder_of,
    progress_of,
    read_run_checkpoint,
)
from truestep.storage.code.code_copy import CodeCopy, copy_at_step, saved_code
from truestep.storage.code.discovery import (
    changed_in_truestep,
    changed_modules,
    checkout_of,
    refuse_changed_paths,
)
from truestep.storage.code.importing import importing_from_copy
from truestep.storage.files import output_file
from truestep.storage.run_folder import RunFolder
from truestep.task import Task, modules_of_task, refuse_misused_hooks
from truestep.utils import randomness, user_code
from truestep.utils.devices import choose_device
from truestep.utils.environment import expanded, usable_cores
from truestep.utils.modules import device_of, explaining_misfit_weights, keeping_modes
from truestep.utils.options import CustomOption
from truestep.utils.randomness import CPU
from truestep.utils.user_code import working_in

DECIDES_OUTPUTS = re.compile(r"truestep/(models|tasks|data|inference)/")  # unlike the loop, say


@contextmanager
def open_saved_run(
    run: Path,
    which: str | None,
    device_name: str,
    code: str | None = None,
    given: "GivenObjects | None" = None,
) -> Iterator[tuple[TrainedModel, Config, dict[str, Any]]]:
    """Yield a run's rebuilt model, its config and the checkpoint. `given` comes from `load`."""
    file = find_checkpoint(run, which)
    checkpoint = read_run_checkpoint(file)
    folder = folder_of(file)
    if code == "saved":
        copy: CodeCopy | None = saved_code(folder or file, checkpoint["step"])
    else:
        copy = copy_at_step(folder, checkpoint["step"]) if folder else None
    if checkpoint["from_python"] and given is None:
        raise UsageError(
            f"{run} was trained by truestep.fit, on objects that its config can't rebuild. "
            "In Python, truestep.load(folder, model=…) fills your model with its weights."
        )
    plain = RunFolder(folder or file.parent).with_moved_paths(checkpoint["config"])
    spec = DataSpec.from_checkpoint(checkpoint)
    config = parse_config(plain).with_batch_size(spec.batch_size)
    plan, device = Plan.from_checkpoint(checkpoint), choose_device(device_name)
    option = 'code="{}"' if given else "--code {}"
    way_back = f"{option.format('saved')} runs the copy" if copy else "go back to the code of then"
    began = Path(checkpoint["code_directory"] or ".")
    with (
        working_in(checkout_of(file, began, checkpoint["config"])),
        importing_from_copy(copy if code == "saved" else None),
        config.trainer.switches(device),
        randomness.forked(device, config.seed),
    ):
        torch.set_num_threads(min(checkpoint["machine"]["threads"], usable_cores()))
        if copy and code is None and not checkpoint["from_python"]:
            edited = [name for name in changed_in_truestep(copy) if DECIDES_OUTPUTS.search(name)]
            refuse_changed_code(changed_modules(copy) + edited, option)
        if copy and code == "saved":
            warn_of_own_edits(copy)
            refuse_changed_paths(copy)
        if given:
            given.complete(config, folder, checkpoint["from_python"], accepts_edits=bool(code))
        if given and given.model is not None:
            model, cause = given.model, "This is not the model that was trained"
            explaining = explaining_misfit_weights("give one like it", cause)
        else:
            model, explaining = config.model.build(spec), explaining_misfit_weights(way_back)
        task = plan.adapt_task(config.task.build(spec, checkpoint["task_settings"]))
        for module in (model, *modules_of_task(task)):
            module.to(device)
        (scaling := Scaling.from_checkpoint(checkpoint)).apply_to_forward(model)
        has_attributes = bool(checkpoint["attributes_state_dict"]["values"])
        attributes = SavedAttributes(model, task, Ranks(device)) if has_attributes else None
        with explaining:
            load_scored_state(checkpoint, model, task, attributes)
        model.eval()
        batch_size = largest_evaluation_micro_batch(config, plan, Ranks(device))
        progress = progress_of(checkpoint)
        trained = TrainedModel(model, task, spec, plan, device, batch_size, progress, scaling)
        yield trained, config, checkpoint


def score_examples(
    trained: TrainedModel, config: Config, examples: Examples, split: str
) -> dict[str, float]:
    """Evaluate a trained model as its run did, with metrics named after `split`."""
    refuse_misused_hooks(trained.task, ["collect", "score", "derived_metrics"])
    model, plan = Replica(trained.model, Ranks(trained.device)), trained.plan
    plan.adapt_replica(model, trained.task)
    examples = plan.adapt_examples(examples)
    with closing(evaluation_loader(config, plan, trained.task, examples, model.ranks)) as loader:
        evaluator = Evaluator(split, model, trained.task, loader)
        return evaluator.score(trained.progress).metrics


class LoadedRun:
    """What `load` returns: a run's best model, with its preprocessing.

    Attributes:
        model: The module. Move it, and the methods below work on that device.
        config: The run's config, as plain data.
    """

    def __init__(self, trained: TrainedModel, config: Config, given: "GivenObjects") -> None:
        self.model: nn.Module = trained.model
        self.config: dict[str, Any] = config.plain()
        self._trained, self._config, self._given = trained, config, given
        # A task that only wraps a loss has no say in how the model is called.
        self._roles_to_run = [] if trained.plan.loss_usage else ["task"]

    def predict(self, inputs: Any) -> Any:
        """Return raw outputs for a tensor, and a table of predictions for a table or its path."""
        self._require(*self._roles_to_run)
        with self._in_use() as trained:
            return predict_for(trained, inputs)

    def evaluate(self, dataset: Any) -> dict[str, float]:
        """Score a `Dataset`, a `DataLoader`, a table or the path of a labelled file."""
        self._require("task", *([] if isinstance(dataset, DataLoader) else ["collate"]))
        with self._in_use() as trained:
            ignore_index = self._config.task.data_request().ignore_index
            examples = examples_to_score(dataset, trained.spec, ignore_index, self._given.collate)
            return score_examples(trained, self._config, examples, "test")

    def export(self, path: str | PathLike[str], format: str = "pt2") -> None:
        """Write the model as `truestep export` does: as pt2, torchscript, onnx or hf."""
        if format not in (formats := [*WRITERS, "hf"]):
            raise UsageError(f"format={format!r} is none of {', '.join(formats)}.")
        self._require(*self._roles_to_run)
        with self._in_use() as trained:
            if trained.device != CPU:
                trained = replace(trained, model=copy.deepcopy(self.model).cpu(), device=CPU)
            if format == "hf":
                export_pretrained(trained, expanded(Path(path)), self._untrained)
            else:
                export_model(trained, format, output_file(Path(path)))

    def _untrained(self) -> nn.Module:
        """Return a model that lacks the trained weights, to check an exported adapter on."""
        if not self._given.from_fit:
            return new_model(self._config, self._trained.spec, Ranks())
        model = copy.deepcopy(self.model).cpu()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.detach().zero_()
        return model

    def _require(self, *roles: str) -> None:
        """Raise if one of these objects was neither given nor could be rebuilt."""
        if lacking := [role for role in roles if role in self._given.lacking]:
            raise UsageError(
                f"This run's {lacking[0]} was an object that can't be rebuilt from its name. "
                f"Give it as truestep.load(…, {lacking[0]}=…)."
            )

    @contextmanager
    def _in_use(self) -> Iterator[TrainedModel]:
        """Put the model in evaluation mode, on whichever device it is by now."""
        device = device_of(self.model)
        for module in modules_of_task(self._trained.task):
            module.to(device)
        with keeping_modes(self.model), self._config.trainer.switches(device):
            yield replace(self._trained, model=self.model.eval(), device=device)


class GivenObjects:
    """What the caller of `load` gave, completed with what can be rebuilt from its name."""

    def __init__(self, run: Path, model: nn.Module | None, task: Any, collate: Any) -> None:
        self.model, self.task, self.collate = model, task, collate
        self.lacking: list[str] = []  # roles that were neither given nor rebuilt
        self._run = run

    def complete(
        self, config: Config, folder: Path | None, from_fit: bool, *, accepts_edits: bool
    ) -> None:
        """Rebuild the task and the collate function if they weren't given, and tell the config."""
        self.from_fit = from_fit
        if from_fit:
            self._complete_from_fit(config, folder, accepts_edits)
        if self.task is not None or "task" in self.lacking:
            give(config, "task", self.task or Task())
        if self.collate is None and isinstance(data := config.data, CustomDataConfig):
            self.collate = data.collate_function("eval_collate" if data.eval_collate else "collate")

    def _complete_from_fit(self, config: Config, folder: Path | None, accepts_edits: bool) -> None:
        if self.model is None:
            raise UsageError(f"truestep.fit made {self._run}. Give the module to fill as model=….")
        known = (RunFolder(folder).record().get("objects") if folder else None) or [{}]
        described = describe(self.model)
        for aspect, what in (("structure", "layers or settings"), ("code", "code")):
            if not accepts_edits and differs_from_known(aspect, described, "model", known):
                raise UsageError(
                    f"This model has other {what} than the one that was trained. Give one like "
                    'that, or add code="current" to use this one with its weights.'
                )
        had = {"task": isinstance(config.task, CustomOption), "collate": "collate" in known[0]}
        for role in (role for role in had if had[role] and getattr(self, role) is None):
            setattr(self, role, _rebuilt(known[0].get(role, {}), role))
            if getattr(self, role) is None:
                self.lacking.append(role)


def _rebuilt(described: Mapping[str, str], role: str) -> Callable[..., Any] | None:
    """Rebuild an object that `fit` was given, if its name alone makes one that is just like it."""
    with suppress(Exception):
        found = user_code.locate(described["name"], role)
        made = found() if isinstance(found, type) else found
        return made if describe(made) == described else None
    return None
