"""The `train` command: Hydra's flags and overrides become one job, a resumed one, or a sweep."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.app.config.checking import check_launch
from truestep.app.config.composing import Composer, composing
from truestep.app.config.resuming import resumed_config
from truestep.app.job import EXIT_STATUS, Job, is_launched, program, quieten_torch, world_size
from truestep.errors import UsageError
from truestep.keys import key_of, quoted
from truestep.runs.files import made_if_used
from truestep.runs.folder import RunFolder
from truestep.signals import StopRequest, catching_signals

log = logging.getLogger(__name__)


def train(argv: Sequence[str], *, exiting: bool) -> int:
    parser = get_args_parser()
    parser.prog = program()
    flags = parser.parse_intermixed_args(argv)
    with (
        catching_signals(exiting=exiting) as stop,
        composing(flags.config_dir, flags.config_path, flags.config_name) as composer,
    ):
        overrides = composer.tidy(flags.overrides)
        if _showed_information(composer, parser, flags, overrides):
            return 0
        command = f"{program()} {shlex.join(argv)}".strip()
        if resumed := _resume_target(composer, overrides, flags.multirun):
            return EXIT_STATUS[
                _run(_resumed_job(composer, resumed, overrides, command), stop)["status"]
            ]
        composed = composer.compose(overrides, RunMode.MULTIRUN if flags.multirun else RunMode.RUN)
        if flags.multirun or composed.hydra.mode == RunMode.MULTIRUN:
            from truestep.app.commands.multirun import run_sweep

            folder = _folder(composer, composed.hydra.sweep, overrides)
            return run_sweep(composer, overrides, folder, command, stop)
        config = composer.checked(composed)
        check_launch(config, world_size(), launched=is_launched())
        _refuse_unused_sweep_settings(composed, overrides)
        folder = _folder(composer, composed.hydra.run, overrides)
        return _run_under_hydra(composer, Job(config, folder, overrides, command=command), stop)


def _showed_information(
    composer: Composer, parser: argparse.ArgumentParser, flags: Any, overrides: list[str]
) -> bool:
    hydra, name, flags.overrides = composer.hydra, composer.config_name, overrides
    with composer.explaining(overrides):
        if flags.help:
            hydra.app_help(name, parser, flags)
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.cfg:
            hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, name, overrides)
        elif flags.shell_completion:
            hydra.shell_completion(name, overrides)
        else:
            return False
    return True


def _refuse_unused_sweep_settings(composed: DictConfig, overrides: list[str]) -> None:
    for override in overrides:
        if key_of(override).startswith(("hydra/launcher", "hydra.launcher", "hydra.sweep")):
            raise UsageError(f"{override} only applies to a sweep. Add --multirun.")
    swept = set(composed.hydra.sweeper.get("params") or ())
    if swept and swept.isdisjoint(map(key_of, overrides)):
        log.warning("This experiment is a sweep, but without --multirun only one run is made.")


def _folder(composer: Composer, node: DictConfig, overrides: list[str]) -> Path:
    with composer.explaining(overrides):
        folder = Path(str(node.dir)).expanduser().absolute()
    if is_launched():  # the ranks' clocks give different names, and a restart needs the old one
        from truestep.app.running.team import agree_on

        folder = Path(agree_on(f"folder/{overrides}", str(folder)))
    return folder


def _resume_target(composer: Composer, overrides: list[str], multirun: bool) -> RunFolder | None:
    asked = composer.parse([override for override in overrides if key_of(override) == "resume"])
    if not asked or asked[-1].value() is None:
        return None
    if multirun:
        raise UsageError(
            "resume= continues one run. To continue a sweep, repeat its command with "
            "hydra.sweep.dir set to its folder."
        )
    typed = str(asked[-1].input_line).partition("=")[2]  # as a number, 007 would lose its zeros
    return RunFolder.open(asked[-1].value() if typed.startswith(("'", '"')) else typed)  # type: ignore[arg-type]


def _resumed_job(composer: Composer, run: RunFolder, overrides: list[str], command: str) -> Job:
    for override in composer.parse([o for o in overrides if key_of(o).startswith("hydra")]):
        is_own_folder = override.key_or_group == "hydra.run.dir" and (
            Path(str(override.value())).resolve() == run.path.resolve()
        )
        if not is_own_folder:
            raise UsageError(
                f"{override.input_line} can't be applied: a resumed run goes on in its own folder. "
                "Copy the folder first to keep both."
            )
    record = run.record()
    if (record.get("starts") or [{}])[0].get("command") == "truestep.fit":
        raise UsageError(
            f"truestep.fit began {run.path}. Call it again, with that folder, to resume."
        )
    config = resumed_config(composer, run.config(), record.get("overrides", []), overrides)
    check_launch(config, world_size(), launched=is_launched())
    began_in = (record.get("starts") or [{}])[0].get("directory", ".")
    return Job(config, run.path, overrides, True, Path(began_in).absolute(), command=command)


def _run(job: Job, stop: StopRequest) -> dict[str, Any]:
    quieten_torch(profiling=job.config.debug.name == "profile")
    from truestep.app.running.session import run_job  # the first import of torch

    return run_job(job, stop)


def _run_under_hydra(composer: Composer, job: Job, stop: StopRequest) -> int:
    """So that Hydra's callbacks run, and the user's code can ask HydraConfig for the folder."""
    outcomes: list[Any] = []

    def task(_config: DictConfig) -> None:
        try:
            outcomes.append(_run(job, stop))
        except Exception as error:  # Hydra would put a line of its own before the message
            outcomes.append(error)

    pinned = [*job.overrides, f"hydra.run.dir={quoted(str(job.folder))}"]
    with made_if_used(job.folder):  # Hydra would make it, even for a start that is refused
        composer.hydra.run(composer.config_name, task, pinned)
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return EXIT_STATUS[outcomes[0]["status"]]
