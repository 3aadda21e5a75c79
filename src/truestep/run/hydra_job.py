"""Running a job as Hydra does: with `HydraConfig`, callbacks, logging and `hydra.job`'s settings.

A single run, a resumed one and a trial under any launcher all come through here.
"""

import logging
import math
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import version
from hydra.conf import HydraConf
from hydra.core import utils
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from truestep.config.compose import Composer, keeping_root_logger
from truestep.config.hydra_internals import Callbacks
from truestep.config.interpolation import escaped, install_secrets, place, relative_to
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.code.code_copy import copies_in, saved_code
from truestep.storage.code.importing import importing_from_copy
from truestep.storage.files import made_if_used
from truestep.storage.run_folder import RunFolder
from truestep.utils import concealing
from truestep.utils.console import log
from truestep.utils.environment import importing_without_gc, is_main_rank
from truestep.utils.keys import flatten
from truestep.utils.signals import StopRequest
from truestep.utils.user_code import importable_from

if TYPE_CHECKING:
    from truestep.config.schema import Config

PER_TRIAL_SECTIONS = ("job", "overrides", "sweep")  # of Hydra's own node


def make_job(
    composer: Composer,
    composed: DictConfig,
    folder: Path,
    known: "Config | None" = None,
    **fields: Any,
) -> Job:
    """Return a composed config's job. Pass the typed config as `known` if it has no `${`."""
    place(composed, folder)
    config, incidental = (known, []) if known else composer.typed_config(composed, folder)
    hydra: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
    if composed.hydra.output_subdir is not None and not Path(composed.hydra.output_subdir).parts:
        raise UsageError("hydra.output_subdir would overwrite the run's config.yaml. Use .hydra.")
    asks_for_saved = config.code == "saved" and RunFolder(folder).has_trained()  # or it is new
    if "code" not in fields and (asks_for_saved or is_requeued(folder, fields.get("command"))):
        fields["code"] = saved_code(folder)
    fields["accepts_edits"] = config.code == "current"
    config.code = None  # it is said for one start, and never saved
    hydra["job"]["chdir"] = bool(composed.hydra.job.chdir)
    flat = flatten(config.plain())
    templates = {key: relative_to(folder, flat[key]) for key in incidental}
    secrets = concealing.typed_in([flat, hydra["job"], hydra["callbacks"]])
    return Job(config, folder, hydra=hydra, incidental=templates, secrets=secrets, **fields)


def is_requeued(folder: Path, command: str | None) -> bool:
    """Tell whether SLURM or torchrun has started again the very command that last ran here."""
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    if all(count == "0" for count in counts) or not copies_in(folder):
        return False
    return command in [
        start["command"] for start in RunFolder(folder).record().get("starts", [])[-1:]
    ]


def run_hydra_job(job: Job, stop: StopRequest) -> dict[str, Any]:
    """Run the job, and return its summary. A failure is raised after the callbacks have seen it."""
    # Torch is imported only now, so that a mistyped key need not wait for it.
    is_first = "truestep.run.runner" not in sys.modules
    with importing_without_gc(is_first):
        import torch

        from truestep.run.runner import run_job

        if is_first:
            torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again

    concealing.keep(job.secrets)
    outcomes: list[Any] = []

    def task_function(_config: DictConfig) -> float:
        _fix_logging(config.hydra)
        try:
            outcomes.append(run_job(job, stop))
        except Exception as error:  # Hydra would put a line of its own before the message
            outcomes.append(error)
            raise
        return objective(job, outcomes[0])

    config = _hydra_config(job.config.plain(), job.hydra, job.folder)
    # Hydra makes the folder, even for a refusal.
    with made_if_used(job.folder), keeping_root_logger(), importing_from_copy(job.code):
        callbacks = job.callbacks or _make_callbacks(config, job.directory)
        names = {"config": config, "config_name": config.hydra.job.config_name}
        if job.sweep is None:
            callbacks.on_run_start(**names)
        context = HydraContext(None, callbacks)  # type: ignore[arg-type]  # nothing is composed
        result = utils.run_job(task_function, config, "hydra.run.dir", None, context)
        if job.sweep is None:
            callbacks.on_run_end(**names, job_return=result)
    if isinstance(outcomes[0], Exception):
        raise outcomes.pop()
    return outcomes[0]


def objective(job: Job, summary: Mapping[str, Any]) -> float:
    """Return a job's result for Hydra: its monitored metric, or the worst value if it has none."""
    trainer = job.config.trainer
    if trainer.monitor is None:
        return math.nan
    score = (summary.get("best") or {}).get(trainer.monitor)
    if summary["status"] == "finished" and score is not None and not math.isnan(score):
        return score
    return math.inf if trainer.chosen_monitor_mode() == "min" else -math.inf


@contextmanager
def as_in_job(plain: Mapping[str, Any], hydra: Mapping[str, Any], folder: Path) -> Iterator[None]:
    """Set a run's `HydraConfig` and environment, for commands that only build its parts."""
    config = _hydra_config(plain, hydra, folder)
    HydraConfig.instance().set_config(config)
    try:
        with utils.env_override(config.hydra.job.env_set):
            yield
    finally:
        HydraConfig.instance().cfg = None


def as_in_saved_run(run: Path) -> AbstractContextManager[None]:
    """Set a saved run's `HydraConfig`, which the user's code may read again as it is rebuilt."""
    try:
        folder = RunFolder.open(run)
        return as_in_job(folder.config(), folder.record().get("hydra", {}), folder.path)
    except UsageError:  # a checkpoint alone is enough to rebuild it
        return nullcontext()


def _hydra_config(plain: Mapping[str, Any], hydra: Mapping[str, Any], folder: Path) -> DictConfig:
    """Return the config as Hydra would compose it, with its own node, for a job in this folder."""
    if not OmegaConf.has_resolver("hydra"):  # in a launcher's worker, which composes nothing
        version.setbase("1.3")
        utils.setup_globals()
    install_secrets()
    concealing.reveal(hydra.get("job", {}).get("env_set", {}))  # to name one that is missing
    shared = {key: value for key, value in hydra.items() if key not in PER_TRIAL_SECTIONS}
    shared["runtime"] = {**hydra.get("runtime", {}), "output_dir": ""}
    config = pickle.loads(_pickled_hydra_node(pickle.dumps(shared)))
    node = config.hydra
    with open_dict(node):
        node.merge_with({key: value for key, value in hydra.items() if key not in shared})
    node.run.dir = node.runtime.output_dir = escaped(str(folder))
    if not is_main_rank():  # or the ranks would overwrite each other's files
        node.output_subdir = None
    config.update(escaped(dict(plain)))
    utils.JobRuntime().set("name", config.hydra.job.get("name", "truestep"))
    return config


@lru_cache(maxsize=8)
def _pickled_hydra_node(settings: bytes) -> bytes:
    """Build Hydra's own node once for all trials: unpickling it is several times as fast."""
    node = OmegaConf.structured(HydraConf)
    with open_dict(node):  # as Hydra composes it
        del node.defaults
        node.merge_with(pickle.loads(settings))
    return pickle.dumps(OmegaConf.create({"hydra": node}))


def _make_callbacks(config: DictConfig, directory: Path) -> Callbacks:
    try:
        with importable_from(directory):
            return Callbacks(config)
    except HydraException as error:
        raise UsageError(f"hydra.callbacks: {error}") from error


def _fix_logging(hydra: DictConfig) -> None:
    if hydra.verbose and hydra.job_logging.get("root") is None:  # there would be no handler
        utils.simple_stdout_log_config(logging.DEBUG if hydra.verbose is True else logging.INFO)
    # A logging config disables the existing loggers by default, and a run would lose its warnings.
    log.disabled = False
