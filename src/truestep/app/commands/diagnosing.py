"""The `doctor` and `lr-find` commands. They take train's overrides, and write no run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.app.building.own_code import working_in
from truestep.app.config.checking import check_launch, check_paths, parse_config
from truestep.app.config.composing import composing
from truestep.app.config.schema import Config
from truestep.app.job import nearby
from truestep.app.output import say
from truestep.errors import UsageError
from truestep.reports.wording import counted
from truestep.runs.files import write_json

if TYPE_CHECKING:
    from truestep.app.building.bench import Bench
    from truestep.diagnose.subject import Finding

MARKS = {"warning": "warning", "fault": "FAULT", "fatal": "FAULT"}


def _configured(overrides: Sequence[str], config_dir: str | None) -> tuple[Config, Path]:
    """The config for one process at a steady peak rate, and the folder that a run would get."""
    with composing(config_dir) as composer:
        composed = composer.compose(composer.tidy(overrides))
        plain, folder = composer.checked(composed).plain(), Path(str(composed.hydra.run.dir))
    if plain["resume"]:
        raise UsageError("resume= is for train. To look at a run's weights, use init_from=.")
    plain["trainer"] |= {"compile": False, "ema_decay": None, "patience": None}
    config = parse_config(plain | {"scheduler": "constant", "distributed": "single"})
    check_launch(config, 1)
    check_paths(config)
    return config, folder


@contextmanager
def _on_the_bench(config: Config) -> Iterator["Bench"]:
    from truestep.app.building.bench import Bench  # the first import of torch

    with working_in(Path.cwd()), ExitStack() as cleanup:
        yield Bench(config, cleanup)


def doctor(overrides: list[str], config_dir: str | None) -> int:
    config, _ = _configured(overrides, config_dir)
    found: list[Finding] = []
    skipped = 0
    with _on_the_bench(config) as bench:
        for claim, findings in bench.examine():
            if findings is None:
                skipped += 1
                continue
            marks = {MARKS[finding.severity] for finding in findings}
            say(f"{min(marks, default='ok'):8} {claim}")
            for finding in findings:
                parts = (f"{finding.place}: {finding.evidence}", finding.mend.strip())
                say("\n".join(f"{'':11}{line}" for part in parts for line in part.splitlines()))
            found += findings
    faults = sum(finding.severity != "warning" for finding in found)
    verdict = f"{counted(faults, 'fault')}" if faults else "Healthy: no fault"
    unchecked = f" {counted(skipped, 'check')} would mean nothing before that is mended." * bool(
        skipped
    )
    say(f"\n{verdict}, {counted(len(found) - faults, 'warning')}.{unchecked}")
    return int(faults > 0)


def lr_find(overrides: list[str], config_dir: str | None) -> int:
    config, folder = _configured(overrides, config_dir)
    if (folder / "config.yaml").exists():
        raise UsageError(f"{folder} holds a run. Choose another hydra.run.dir.")
    config.optimizer.lr = 1.0
    with _on_the_bench(config) as bench, bench.new_trainer() as trainer:
        from truestep.diagnose.lr_find import range_test
        from truestep.reports.instruments import draw_range_test

        result: dict[str, Any] = asdict(range_test(trainer))
    write_json(folder / "lr_find.json", result)
    say(
        f"Tried {len(result['rates'])} rates from {result['rates'][0]:g} to "
        f"{result['rates'][-1]:.2g}."
    )
    say(f"Plot: {nearby(draw_range_test(folder.absolute(), **result))}")
    if result["suggestion"] is None:
        say("The loss did not fall at any rate. `truestep doctor` looks for the cause.")
        return 1
    say(f"Suggested, a tenth of the rate at the lowest loss: optimizer.lr={result['suggestion']:g}")
    return 0
