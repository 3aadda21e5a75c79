"""The `train` command: Hydra's flags and overrides become one job, a resumed one, or a sweep."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.config.compose import Composer, composing
from truestep.config.hydra_internals import command_line_parser
from truestep.environment import is_launched, program, quieten_torch, world_size
from truestep.errors import UsageError
from truestep.keys import key_of, quoted
from truestep.run.job import EXIT_STATUS, Job
from truestep.signals import catching_signals
from truestep.storage.files import made_if_used
from truestep.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def train(argv: Sequence[str], *, exiting: bool) -> int:
    """All that needs torch is imported late, so that --help and a mistyped key don't wait."""
    parser = command_line_parser()
    parser.prog = program()
    flags = parser.parse_intermixed_args(argv)
    command = f"{program()} {shlex.join(argv)}".strip()
    with (
        catching_signals(exiting=exiting) as stop,
        composing(flags.config_dir, flags.config_path, flags.config_name) as composer,
    ):
        overrides = composer.tidy(flags.overrides)
        if _showed_information(composer, parser, flags, overrides):
            return 0
        if run := _run_to_resume(composer, overrides, flags.multirun):
            job = _resumed_job(composer, run, overrides, command)
            from truestep.run.runner import run_job

            return EXIT_STATUS[run_job(job, stop)["status"]]

        composed = composer.compose(overrides, RunMode.MULTIRUN if flags.multirun else RunMode.RUN)
        if flags.multirun or composed.hydra.mode == RunMode.MULTIRUN:
            from truestep.commands.multirun import multirun

            folder = _folder(composer, composed.hydra.sweep, overrides)
            return multirun(composer, overrides, folder, command, stop)

        config = composer.checked(composed)
        config.check_launch(world_size())
        _refuse_unused_sweep_settings(composed, overrides)
        folder = _folder(composer, composed.hydra.run, overrides)
        job = Job(config, folder, overrides, command=command)
        outcomes: list[Any] = []

        def task_function(_config: DictConfig) -> None:
            from truestep.run.runner import run_job

            try:
                outcomes.append(run_job(job, stop))
            except Exception as error:  # Hydra would put a line of its own before the message
                outcomes.append(error)

        # Through Hydra, so that its callbacks run and the user's code can ask HydraConfig.
        with made_if_used(folder):  # Hydra makes it, even for a start that is refused
            pinned = [*overrides, f"hydra.run.dir={quoted(str(folder))}"]
            composer.hydra.run(composer.config_name, task_function, pinned)
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return EXIT_STATUS[outcomes[0]["status"]]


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
        from truestep.run.process_group import agree_on

        folder = Path(agree_on(f"folder/{overrides}", str(folder)))
    return folder


def _run_to_resume(composer: Composer, overrides: list[str], multirun: bool) -> RunFolder | None:
    asked = composer.parse([override for override in overrides if key_of(override) == "resume"])
    if not asked or asked[-1].value() is None:
        return None
    if multirun:
        raise UsageError(
            "resume= continues one run. To continue a sweep, repeat its command with "
            "hydra.sweep.dir set to its folder."
        )
    typed = str(asked[-1].input_line).partition("=")[2]  # as a number, 007 would lose its zeros
    is_quoted = typed.startswith(("'", '"'))
    return RunFolder.open(str(asked[-1].value()) if is_quoted else typed)


def _resumed_job(composer: Composer, run: RunFolder, overrides: list[str], command: str) -> Job:
    for override in composer.parse([o for o in overrides if key_of(o).startswith("hydra")]):
        named = Path(str(override.value())).resolve()
        if override.key_or_group != "hydra.run.dir" or named != run.path.resolve():
            raise UsageError(
                f"{override.input_line} can't be applied: a resumed run goes on in its own folder. "
                "Copy the folder first to keep both."
            )
    record, saved = run.record(), run.config()
    first_start = (record.get("starts") or [{}])[0]
    if first_start.get("command") == "truestep.fit":
        raise UsageError(
            f"truestep.fit began {run.path}. Call it again with that folder to resume."
        )
    quieten_torch(profiling="debug=profile" in [*overrides, *record.get("overrides", [])])
    from truestep.config.resume import resumed_config

    config = resumed_config(composer, saved, record.get("overrides", []), overrides)
    config.check_launch(world_size())
    directory = Path(first_start.get("directory", ".")).absolute()
    return Job(
        config, run.path, overrides, asked_to_resume=True, directory=directory, command=command
    )
