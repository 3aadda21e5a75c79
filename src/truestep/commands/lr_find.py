"""The `lr-find` command. It takes train's overrides, and writes no run."""

from contextlib import ExitStack
from dataclasses import asdict

from truestep.commands.train import dry_job
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.files import write_json
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import say
from truestep.utils.formatting import nearby


def lr_find(overrides: list[str], config_dir: str | None) -> int:
    with dry_job(overrides, config_dir) as job:
        return _suggest_rate(job)


def _suggest_rate(job: Job) -> int:
    config, folder = job.config, job.folder
    if RunFolder(folder).config_file.exists():
        raise UsageError(f"{folder} holds a run. Choose another hydra.run.dir.")
    from truestep.doctor.range_test import range_test
    from truestep.reports.instruments import draw_range_test
    from truestep.run.dry_run import DryRun

    config.optimizer.lr = 1.0
    with ExitStack() as cleanup, DryRun(config, cleanup).new_trainer() as trainer:
        result = range_test(trainer)
    write_json(folder / "lr_find.json", asdict(result))
    say(f"Tried {len(result.rates)} rates from {result.rates[0]:g} to {result.rates[-1]:.2g}.")
    say(f"Plot: {nearby(draw_range_test(folder.absolute(), **asdict(result)))}")
    if result.suggestion is None:
        say("The loss did not fall at any rate. `truestep doctor` looks for the cause.")
        return 1
    say(f"Suggested, a tenth of the rate at the lowest loss: optimizer.lr={result.suggestion:g}")
    return 0
