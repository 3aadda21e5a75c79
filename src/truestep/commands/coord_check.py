"""The `coord-check` command, which verifies muP on a few updates at several widths."""

import math
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from truestep.commands.train import dry_job
from truestep.config.compose import composing
from truestep.config.hydra_internals import expand_grid
from truestep.errors import Diverged, UsageError, listed
from truestep.run.job import Job
from truestep.storage.files import write_json
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import is_number, parsed_value
from truestep.utils.console import answer, counted, nearby, table_text
from truestep.utils.keys import key_of

if TYPE_CHECKING:
    from truestep.doctor.coordinates import Layer, Sizes


def coord_check(overrides: list[str], config_dir: str | None) -> int:
    """Print and draw how each layer follows the width. Return 1 if one is wrongly scaled."""
    key, by_width = _widths(overrides, config_dir)
    measured = {}
    for width, own in by_width.items():
        with dry_job(own, config_dir) as job:
            if RunFolder(job.folder).config_file.exists():
                raise UsageError(f"{job.folder} holds a run. Choose another hydra.run.dir.")
            try:
                measured[width] = _measure_seeds(job)
            except Diverged as divergence:
                answer(f"The check fails at {key}={width}. {divergence} Try a lower rate.")
                return 1
    from truestep.doctor.coordinates import layers_by_width

    layers = list(layers_by_width(measured))
    if all(math.isnan(layer.slope(layer.changes)) for layer in layers):
        raise UsageError("The updates changed no layer's output at every width. Is the rate 0?")
    _show(layers, key, job.folder)
    return _conclude(layers, key, job)


def _widths(overrides: list[str], config_dir: str | None) -> tuple[str, dict[float, list[str]]]:
    """Return the first key with several values, and the overrides at each. Others move with it."""
    with composing(config_dir) as composer:
        parsed = composer.parse(composer.tidy(overrides))
        swept = [one for one in parsed if one.is_sweep_override() and not one.is_interval_sweep()]
        columns = [[only for (only,) in expand_grid([one])] for one in swept]
    widths = [parsed_value(one.partition("=")[2]) for one in next(iter(columns), [])]
    if len(set(widths)) < 2 or not all(is_number(width) and width > 0 for width in widths):
        raise UsageError(
            "coord-check needs a key with several sizes, as model.width=32,64,128,256."
        )
    if any(len(column) != len(widths) for column in columns):
        keys = listed([key_of(column[0]) for column in columns if column])
        raise UsageError(f"{keys} move together, so they need equally many values.")
    fixed = [str(one.input_line) for one in parsed if one not in swept]
    rows = zip(widths, *columns, strict=True)
    return key_of(columns[0][0]), {width: [*fixed, *own] for width, *own in sorted(rows)}


def _measure_seeds(job: Job) -> list[dict[str, "Sizes"]]:
    from truestep.doctor.coordinates import SEEDS, measure_layers
    from truestep.run.assembly import DryRun

    runs = []
    with ExitStack() as cleanup:
        run = DryRun(job.config, cleanup)
        for seed in range(job.config.seed, job.config.seed + SEEDS):
            run.config.seed = seed % 2**32
            with run.new_trainer() as trainer:
                runs.append(measure_layers(trainer))
    return runs


def _show(layers: list["Layer"], key: str, folder: Path) -> None:
    from truestep.reports.curves import draw_coordinates

    rows = []
    for layer in layers:
        slopes = (layer.slope(layer.outputs), layer.slope(layer.changes))
        cells = ["–" if math.isnan(slope) else f"{slope:+.2f}" for slope in slopes]
        rows.append([layer.name, *cells, "wrong" if layer.fault else ""])
    answer(f"Slopes against {key} on logarithmic axes. Under muP, those of the changes are near 0.")
    answer(table_text(["layer", "output", "change", ""], rows))
    numbers = [
        asdict(layer) | {"slope_of_change": layer.slope(layer.changes), "fault": layer.fault}
        for layer in layers
    ]
    write_json(folder / "coord_check.json", {"key": key, "layers": numbers})
    answer(f"Plot: {nearby(draw_coordinates(folder, key, numbers))}")


def _conclude(layers: list["Layer"], key: str, job: Job) -> int:
    if not (wrong := [layer for layer in layers if layer.fault]):
        answer(f"The check passes: all {len(layers)} layers keep their size as {key} grows.")
        return 0
    first, *later = wrong
    more = f" Of those after it, {counted(len(later), 'layer')} too." if later else ""
    answer(f"The check fails. {first.name} is wrongly scaled: {first.fault}.{more}")
    if job.config.model.mup_base:
        answer("Look at that layer and at the code before it for a factor that follows the width.")
    else:
        base = f"{key.removeprefix('model.')}:{first.widths[0]}"
        answer(f"This model has no muP. Add 'model.mup_base={{{base}}}'.")
    return 1
