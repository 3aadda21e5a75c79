"""The `train` command: Hydra's flags and overrides become a job, or a sweep.

All that needs torch is imported late, so that --help and a mistyped key don't wait for it.
"""

import argparse
import io
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.config.compose import Composer, composing
from truestep.config.hydra_internals import get_args_parser
from truestep.config.interpolation import Clock
from truestep.config.mistakes import unknown_flag
from truestep.config.saved import SavedConfig, for_defaults, is_typed, typed_path
from truestep.errors import UsageError
from truestep.run.hydra_job import as_in_job, is_requeued, make_job, run_hydra_job
from truestep.run.job import EXIT_STATUS, Job
from truestep.storage.code.code_copy import saved_code, saved_options
from truestep.storage.code.discovery import checkout_of
from truestep.storage.files import made_if_used
from truestep.storage.run_folder import RunFolder
from truestep.utils.concealing import conceal_override
from truestep.utils.console import answer, log, say
from truestep.utils.environment import expanded, is_launched, program, world_size
from truestep.utils.keys import key_of
from truestep.utils.signals import catching_signals
from truestep.utils.user_code import working_in

SWEEP_KEYS = ("hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweep")
PLACING_KEYS = ("hydra.run", "hydra.mode", *SWEEP_KEYS)
COMPLETED_COMMANDS = "truestep python python3 train.sh"
BASH_COMPLETION = r"""
_truestep_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words start choices
    read -ra words <<< "$line"
    case "${words[0]##*/} ${words[1]}" in
        "truestep train" | "truestep doctor" | "truestep lr-find" | "truestep coord-check")
            start=("${words[0]}" train) ;;
        python*train.py) grep -qs truestep "${words[1]}" && start=("${words[@]:0:2}") ;;
        train.sh*) grep -qs TRUESTEP "${words[0]}" && start=("${words[0]}") ;;
    esac
    local word=${line##* } rest=${words[*]:${#start[@]}}
    [[ -n $start && ( -z $word || -n $rest ) && $word != -* ]] || return 0
    [[ -n $word ]] || rest+=" "
    choices=$(COMP_LINE="truestep $rest" "${start[@]}" -sc query=bash 2> /dev/null)
    read -ra COMPREPLY <<< "$choices"
    # Where bash breaks words at =, it replaces only what follows.
    [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ -z $choices ]] || compopt -o nospace 2> /dev/null
    return 0
}
complete -o default -F _truestep_complete"""


def train(argv: Sequence[str], *, exiting: bool) -> int:
    """Run `train` with Hydra's command line, and return the exit status."""
    parser = get_args_parser()
    parser.prog = program()
    flags, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        raise unknown_flag(list(argv[argv.index(unknown[0]) :]))
    _refuse_unused_flags(flags)
    command = f"{program()} {shlex.join(map(conceal_override, argv))}".strip()
    with (
        catching_signals(exiting=exiting) as stop,
        composing(flags.config_dir, flags.config_path, flags.config_name) as composer,
    ):
        overrides = composer.tidy(flags.overrides)
        if flags.cfg and (is_typed(overrides, "resume") or is_typed(overrides, "fork")):
            raise UsageError(
                "--cfg doesn't apply resume= or fork=. A run's config is in its config.yaml."
            )
        if _show_information(composer, parser, flags, overrides):
            return 0
        if run := _run_to_resume(composer, overrides, flags.multirun):
            job = _resumed_job(composer, run, overrides, command)
            return EXIT_STATUS[run_hydra_job(job, stop)["status"]]

        _prefer_saved_options(composer, overrides, command)
        composed = _compose_run_or_sweep(composer, for_defaults(overrides), flags.multirun)
        if flags.multirun or composed.hydra.mode == RunMode.MULTIRUN:
            from truestep.commands.multirun import multirun

            folder = agreed_folder(composer, composed, "sweep", overrides)
            return multirun(composer, overrides, folder, argv, command, stop)

        job = _single_job(composer, composed, overrides, command)
        return EXIT_STATUS[run_hydra_job(job, stop)["status"]]


@contextmanager
def dry_job(overrides: Sequence[str], config_dir: str | None) -> Iterator[Job]:
    """Yield the job that `train` would run, in its surroundings. An unused folder is removed."""
    with composing(config_dir) as composer, ExitStack() as stack:
        composed = composer.compose(composer.tidy(overrides))
        job = make_job(composer, composed, _output_folder(composer, composed, "run"))
        for folder in reversed([job.folder, *job.folder.parents]):
            stack.enter_context(made_if_used(folder))
        stack.enter_context(as_in_job(job.config.plain(), job.hydra, job.folder))
        if job.chdir:
            stack.enter_context(working_in(job.directory, job.folder))
        yield job


def _single_job(
    composer: Composer, composed: DictConfig, overrides: list[str], command: str
) -> Job:
    def job_in(folder: Path) -> Job:
        if forked := typed_path(composer, overrides, "fork"):
            saved = SavedConfig.to_fork(forked)
            return job_from_saved_run(composer, saved, folder, overrides, command=command)
        job = make_job(composer, composed, folder, overrides=overrides, command=command)
        job.config.check_launch(world_size())
        return job

    if is_launched():  # a mistake must not wait for the other ranks
        job_in(_output_folder(composer, composed, "run"))
    job = job_in(agreed_folder(composer, composed, "run", overrides))
    for override in overrides:
        if key_of(override).startswith(SWEEP_KEYS):
            raise UsageError(f"{override} only applies to a sweep. Add --multirun.")
    swept = set(composed.hydra.sweeper.get("params") or ())
    if swept and swept.isdisjoint(map(key_of, overrides)):
        log.warning("This experiment is a sweep, but without --multirun only one run is made.")
    return job


def _prefer_saved_options(composer: Composer, overrides: list[str], command: str) -> None:
    """Compose from the folder's copy of the config files, if its saved code is to be run."""
    typed = composer.parse(
        [o for o in overrides if key_of(o) in ("hydra.run.dir", "hydra.sweep.dir")]
    )
    for folder in [expanded(str(override.value())) for override in typed[-1:]]:
        if "code=saved" in overrides or is_requeued(folder, command):
            composer.prefer(saved_options(folder))


def _compose_run_or_sweep(composer: Composer, overrides: list[str], multirun: bool) -> DictConfig:
    try:
        return composer.compose(overrides, RunMode.MULTIRUN if multirun else RunMode.RUN)
    except UsageError:  # such as several values, which are right if hydra.mode asks for a sweep
        if composer.hydra.get_mode(composer.config_name, overrides) != RunMode.MULTIRUN:
            raise
        return composer.compose(overrides, RunMode.MULTIRUN)


def _refuse_unused_flags(flags: argparse.Namespace) -> None:
    if flags.experimental_rerun:
        raise UsageError(
            "--experimental-rerun is not supported. To continue a run, use resume=FOLDER; "
            "the command that began it is in its run.json."
        )
    if flags.resolve and not (flags.cfg or flags.help):
        raise UsageError("--resolve only applies to --cfg and --help. Add --cfg job.")
    if flags.package and not flags.cfg:
        raise UsageError("--package only applies to --cfg. Add --cfg job.")
    if flags.run and flags.multirun:
        raise UsageError("--run and --multirun exclude each other. Leave one out.")
    if flags.cfg and flags.info:
        raise UsageError("--cfg and --info exclude each other. Leave one out.")


def _show_information(
    composer: Composer, parser: argparse.ArgumentParser, flags: Any, overrides: list[str]
) -> bool:
    """Answer a flag such as --help or --cfg, and return whether there was one."""
    hydra, name = composer.hydra, composer.config_name
    flags.overrides = overrides
    with composer.explaining(overrides):
        if flags.help:
            hydra.app_help(name, parser, flags)
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.cfg:
            if flags.resolve:  # this finds the secrets that are to be hidden
                composer.plain(composer.compose(overrides))
            with redirect_stdout(io.StringIO()) as shown:
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
            answer(shown.getvalue().removesuffix("\n"))
        elif flags.info:
            hydra.show_info(flags.info, name, overrides)
        elif flags.shell_completion:
            _shell_completion(composer, overrides)
        else:
            return False
    return True


def _output_folder(composer: Composer, composed: DictConfig, kind: str) -> Path:
    """Return `hydra.run.dir` or `hydra.sweep.dir`, for the `kind` run or sweep."""
    HydraConfig.instance().set_config(composed)  # for ${hydra:...}
    with composer.explaining([]):
        folder = expanded(str(composed.hydra[kind].dir))
    for path in (folder, *folder.parents):
        if os.path.isfile(path):  # noqa: PTH113 (which never raises)
            raise UsageError(f"hydra.{kind}.dir must be a folder, but {path} is a file.")
    return folder


def agreed_folder(
    composer: Composer, composed: DictConfig, kind: str, overrides: list[str]
) -> Path:
    """Return one output folder for all ranks and restarts, although their clocks differ."""
    if not is_launched():
        return _output_folder(composer, composed, kind)
    from truestep.distributed.process_group import agree_on

    own = f"{composer.clock.moment.isoformat()} {composer.clock.suffix}"
    moment, suffix = agree_on(f"clock/{overrides}", own).split()
    composer.set_clock(Clock(datetime.fromisoformat(moment), suffix))
    return Path(agree_on(f"folder/{overrides}", str(_output_folder(composer, composed, kind))))


def _run_to_resume(composer: Composer, overrides: list[str], multirun: bool) -> RunFolder | None:
    if multirun and is_typed(overrides, "resume"):
        raise UsageError(
            "resume= continues one run. To continue a sweep, repeat its command with "
            "hydra.sweep.dir set to its folder."
        )
    if (path := typed_path(composer, overrides, "resume")) is None:
        return None
    run = RunFolder.open(path)
    if path.is_file() and path.name != "last.pt":
        raise UsageError(
            f"resume= goes on from a run's last checkpoint, and can't go back to {path.name}. "
            "Name the run's folder. fork= goes on from this file as a new run, and init_from= "
            "takes its weights alone."
        )
    return run


def _resumed_job(composer: Composer, run: RunFolder, overrides: list[str], command: str) -> Job:
    for override in composer.parse([o for o in overrides if key_of(o).startswith(PLACING_KEYS)]):
        named = Path(str(override.value())).resolve()
        if override.key_or_group != "hydra.run.dir" or named != run.path.resolve():
            raise UsageError(
                f"{override.input_line} can't be applied: a resumed run goes on in its own folder. "
                "To keep both, use fork= in place of resume=."
            )
    return job_from_saved_run(
        composer,
        SavedConfig.of_run(run),
        run.path,
        overrides,
        asked_to_resume=True,
        command=command,
    )


def job_from_saved_run(
    composer: Composer, saved: SavedConfig, folder: Path, overrides: list[str], **fields: Any
) -> Job:
    """Return a job in `folder`, from a run's saved config and these overrides."""
    record, composed = saved.run.record(), saved.compose(composer, overrides)
    directory = checkout_of(saved.run.path, saved.began, saved.plain)
    job = make_job(composer, composed, folder, overrides=overrides, directory=directory, **fields)
    if composed.code == "saved" and job.code is None and "code" not in fields:  # a new fork
        job.code = saved_code(saved.run.path, saved.step)
    # A saved value that followed the clock is plain text by now, but stays free to differ.
    retyped = {key_of(o) for o in overrides if o not in record.get("overrides", [])}
    kept = {k: v for k, v in record.get("incidental", {}).items() if k not in retyped}
    job.incidental = kept | job.incidental
    job.config.check_launch(world_size())
    return job


def _shell_completion(composer: Composer, overrides: list[str]) -> None:
    if overrides == ["install=bash"]:
        say(f"{BASH_COMPLETION} {COMPLETED_COMMANDS}")
    elif overrides == ["uninstall=bash"]:
        say(f"complete -r {COMPLETED_COMMANDS}; unset -f _truestep_complete")
    elif overrides == ["query=bash"]:
        composer.hydra.shell_completion(composer.config_name, overrides)
    else:
        raise UsageError("--shell-completion takes install=bash or uninstall=bash.")
