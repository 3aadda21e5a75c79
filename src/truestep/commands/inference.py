"""The commands that use a trained model: `evaluate`, `predict` and `export`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from truestep.config.schema import Config
from truestep.data.samplers import Examples
from truestep.data.source import existing_path
from truestep.data.spec import DataSpec
from truestep.data.streams.splits import size_of
from truestep.distributed.ranks import Ranks
from truestep.errors import UsageError, listed
from truestep.inference.exporters import CHECKED_AT, export_model, export_pretrained, sidecar_of
from truestep.inference.inputs import batches_to_predict, labelled_examples
from truestep.inference.trained_model import outputs_of, write_continuation, write_predictions
from truestep.run.components import load_data, new_model
from truestep.run.saved_run import open_saved_run, score_examples
from truestep.storage.checkpoint_files import find_checkpoint
from truestep.storage.files import output_file, strict_json
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import answer, counted, log, nearby, number, say, table_text
from truestep.utils.environment import expanded
from truestep.utils.keys import is_validation

ROUNDING = 1e-4  # the relative difference between two scores that counts as none


def evaluate(
    run: Path,
    split: str | None,
    data: Path | None,
    checkpoint: str | None,
    json: bool,
    device: str,
    code: str | None,
) -> None:
    data = existing_path(str(data), "--data").absolute() if data else None
    split = split or ("test" if data else "val")
    if not (split == "test" or is_validation(split)):
        raise UsageError(f"--split must be val, test or val_NAME, not {split}.")
    with open_saved_run(run, checkpoint, device, code) as (trained, config, saved):
        if data:
            ignore_index = config.task.data_request().ignore_index
            examples = labelled_examples(data, trained.spec, ignore_index)
        else:
            examples = _own_split(config, trained.spec, saved["data"], split)
        metrics = score_examples(trained, config, examples, split)
    if not data:
        _warn_of_other_scores(metrics, _logged_scores(run, saved))
    if json:
        answer(strict_json(metrics))
    else:
        size = counted(size_of(examples) or 0, "example")
        answer(f"The checkpoint of step {saved['step']:,}, on {size}:")
        answer(table_text(list(metrics), [list(map(number, metrics.values()))]))


def _logged_scores(run: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what the run measured on this checkpoint's weights."""
    step, best = checkpoint["step"], checkpoint["best_state_dict"]
    logged = dict(best["scores"]) if best["step"] == step else {}
    with suppress(UsageError):  # a checkpoint without its folder
        folder = RunFolder.open(run)
        logged |= next((line for line in folder.metrics() if line["step"] == step), {})
        if (summary := folder.summary()).get("best", {}).get("step") == step:
            logged |= summary["test"]
    return logged


def _warn_of_other_scores(metrics: dict[str, float], logged: dict[str, Any]) -> None:
    """Warn if today's scores differ from the logged ones by more than rounding."""
    differing = [
        f"{key} is {number(value)}, but the run logged {number(logged[key])}"
        for key, value in metrics.items()
        if logged.get(key) is not None
        and abs(value - logged[key]) > ROUNDING * max(abs(logged[key]), 0.01)
    ]
    if differing:
        log.warning(
            f"{'; '.join(differing[:3])}. The code or a library has changed, "
            "or the score depends on the device or on random numbers."
        )


def _own_split(config: Config, spec: DataSpec, fingerprint: dict[str, str], split: str) -> Examples:
    """Read a split of the run's own data, which must be unchanged."""
    fix = "To score another file, name it in --data."
    try:
        config.data.check_paths()
    except UsageError as missing:
        raise UsageError(f"The run's data is gone ({missing}) {fix}") from None
    data = load_data(config, spec)
    if data.fingerprint != fingerprint:
        raise UsageError(f"The run's data has changed, so its {split} split is unknown. {fix}")
    if split not in data.splits:
        raise UsageError(f"This run has no {split} split, only {listed(list(data.splits))}. {fix}")
    return data.splits[split]


def predict(
    run: Path,
    source: str,
    out: Path,
    layer: str | None,
    checkpoint: str | None,
    device: str,
    code: str | None,
    **sampling: Any,
) -> None:
    out = output_file(out, source)
    suffix = out.suffix.lower()
    with open_saved_run(run, checkpoint, device, code) as (trained, config, _):
        output_file(out, *config.data.paths().values())
        if trained.spec.kind == "text" and suffix != ".npy" and not layer:
            write_continuation(out, trained, source, **sampling)
            say(f"Wrote {counted(sampling['length'], 'new token')} to {out}.")
            return
        if suffix not in (".csv", ".npy"):
            raise UsageError(
                f"--out must end in .csv (predictions) or .npy (raw outputs), not {out.name}."
            )
        batches, images = batches_to_predict(source, trained)
        values = outputs_of(trained, batches, layer)
    write_predictions(out, trained, values, layer, images)
    say(f"Wrote {counted(len(values), 'row')} to {nearby(out)}.")


def export(run: Path, format: str, out: Path, checkpoint: str | None, code: str | None) -> None:
    if format == "hf":
        out = expanded(out).absolute()
        with open_saved_run(run, checkpoint, "cpu", code) as (trained, config, _):
            construct = partial(new_model, config, trained.spec, Ranks())
            call = export_pretrained(trained, out, construct)
        say(f"Wrote {nearby(out)}. Loaded again, it has the trained weights. To use it:\n  {call}")
        return
    out = output_file(out, *find_checkpoint(run, checkpoint).parent.glob("*.pt"))
    with open_saved_run(run, checkpoint, "cpu", code) as (trained, _, _):
        difference = export_model(trained, format, out)
    sizes = ", ".join(map(str, CHECKED_AT))
    say(f"Wrote {nearby(out)}, with its preprocessing and labels in {sidecar_of(out).name}.")
    say(f"Loaded again, it is within {difference:.1g} of the eager model at batch sizes {sizes}.")
