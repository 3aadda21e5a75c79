"""The commands that use a trained model: evaluate, predict and export."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from truestep import randomness
from truestep.app.building import build
from truestep.app.building.own_code import working_in
from truestep.app.building.setup import largest_evaluation_pass, make_loader
from truestep.app.config.checking import check_paths, parse_config
from truestep.app.config.schema import Config
from truestep.app.job import nearby
from truestep.app.output import say, table_text
from truestep.contracts import Examples, Stateful
from truestep.cores import usable_cores
from truestep.data.bundle import Spec, existing_path
from truestep.data.text import read_text
from truestep.engine.evaluation import Evaluator
from truestep.engine.hardware import choose_device, global_switches
from truestep.engine.ranks import Ranks
from truestep.engine.replica import Replica
from truestep.errors import UsageError
from truestep.inference import export as exporting
from truestep.inference import inputs
from truestep.inference import predict as predicting
from truestep.inference.trained import Trained
from truestep.reports.wording import counted, number
from truestep.runs.checkpoints import find_checkpoint, read_run_checkpoint, scored_weights
from truestep.runs.files import strict_json

log = logging.getLogger(__name__)


@contextmanager
def opened(
    run: Path, which: str | None, device_name: str
) -> Iterator[tuple[Trained, Config, dict[str, Any]]]:
    """All comes from the checkpoint, so the folder may have moved and the data may be gone."""
    checkpoint = read_run_checkpoint(find_checkpoint(run, which))
    if checkpoint["from_python"]:
        raise UsageError(
            f"{run} was trained by truestep.fit, on objects that its config can't rebuild. "
            "Load the checkpoint's model_state_dict into your model instead."
        )
    config, spec = parse_config(checkpoint["config"]), Spec.from_checkpoint(checkpoint)
    device = choose_device(device_name)
    with ExitStack() as stack:
        stack.enter_context(working_in(Path(checkpoint["code_directory"] or ".")))
        stack.enter_context(global_switches(device, config.trainer.deterministic))
        stack.enter_context(randomness.aside(device, config.seed))
        torch.set_num_threads(min(checkpoint["machine"]["threads"], usable_cores()))
        model = build.build_model(config, spec)
        try:
            model.load_state_dict(scored_weights(checkpoint))
        except RuntimeError as error:
            raise UsageError(f"The model's code has changed since this run. {error}") from None
        task = build.build_task(config, spec, checkpoint["task_settings"], build.Given())
        if isinstance(task, Stateful):
            task.load_state_dict(checkpoint["task_state_dict"])
        if isinstance(task, torch.nn.Module):
            task.to(device)
        model.to(device).eval()
        yield (
            Trained(model, task, spec, device, largest_evaluation_pass(config, Ranks(device))),
            config,
            checkpoint,
        )


def evaluate(
    run: Path, split: str | None, data: Path | None, checkpoint: str | None, json: bool, device: str
) -> None:
    data = data and existing_path(str(data), "--data").absolute()
    split = split or ("test" if data else "val")
    with opened(run, checkpoint, device) as (trained, config, saved):
        if data:
            ignore_index = getattr(config.task, "ignore_index", -100)
            examples = inputs.labelled_examples(data, trained.spec, ignore_index)
        else:
            examples = _runs_own_split(config, split, saved["data"])
        ranks = Ranks(trained.device)
        with closing(make_loader(config, examples, ranks)) as loader:
            metrics = (
                Evaluator(split, Replica(trained.model, ranks), trained.task, loader)
                .score()
                .metrics
            )
    if json:
        say(strict_json(metrics))
    else:
        say(f"The checkpoint of step {saved['step']:,}, on {counted(len(examples), 'example')}:")
        say(table_text(list(metrics), [list(map(number, metrics.values()))]))


def _runs_own_split(config: Config, split: str, fingerprint: dict[str, str]) -> Examples:
    mend = "To score another file, name it in --data."
    try:
        check_paths(config.model_copy(update={"init_from": None}))
    except UsageError as missing:
        raise UsageError(f"The run's data is gone ({missing}) {mend}") from None
    data = build.load_data(config, build.Given())
    if data.fingerprint != fingerprint:
        raise UsageError(
            f"The run's data has changed, so its {split} split is no longer known. {mend}"
        )
    if split not in data.splits:
        raise UsageError(f"This run has no {split} split. {mend}")
    return data.splits[split]


def predict(
    run: Path,
    source: str,
    out: Path,
    layer: str | None,
    checkpoint: str | None,
    device: str,
    **sampling: Any,
) -> None:
    path, out = Path(source).expanduser().absolute(), _writable(out, source)
    with opened(run, checkpoint, device) as (trained, _, _):
        is_text, suffix = trained.spec.kind == "text", out.suffix.lower()
        if suffix not in (".csv", ".npy") and (layer or not is_text):
            raise UsageError(
                f"--out must end in .csv (predictions) or .npy (raw outputs), not {out.name}."
            )
        files: list[Path] = []
        if is_text:
            prompt = read_text(path) if os.path.isfile(path) else source  # noqa: PTH113 (may be too long)
            tokens = predicting.prompt_tokens(prompt, trained)
            if suffix != ".npy" and not layer:
                predicting.write_continuation(out, trained, tokens, **sampling)
                say(f"Wrote {counted(sampling['length'], 'new token')} to {out}.")
                return
            window = torch.tensor([tokens[-trained.spec.encoding["context"] :]])
            batches = iter([predicting.as_batch(window)])
        else:
            examples, files = inputs.unlabelled_examples(
                existing_path(str(path), "INPUT"), trained.spec
            )
            batches = trained.batches(examples)
        outputs = predicting.outputs_of(trained, batches, layer)
    if suffix == ".npy":
        predicting.write_array(out, outputs)
    else:
        named = {"file": [str(nearby(file)) for file in files]} if files else {}
        columns = (
            predicting.numbered_columns(layer, outputs)
            if layer
            else predicting.prediction_columns(trained, outputs)
        )
        predicting.write_table(out, named | columns)
    say(f"Wrote {counted(len(outputs), 'row')} to {nearby(out)}.")


def _writable(out: Path, source: str | Path) -> Path:
    out = out.expanduser().absolute()
    if out.is_dir():
        raise UsageError(f"--out must name a file, but {out} is a folder.")
    if out.exists() and os.path.exists(source) and out.samefile(source):  # noqa: PTH110
        raise UsageError(f"--out would overwrite the input, {out}.")
    return out


def export(run: Path, file_format: str, out: Path, checkpoint: str | None) -> None:
    out = _writable(out, find_checkpoint(run, checkpoint))
    with opened(run, checkpoint, "cpu") as (trained, _, _):
        difference = exporting.export(trained, file_format, out)
    say(
        f"Wrote {nearby(out)}, with its preprocessing and labels in "
        f"{exporting.sidecar_of(out).name}.\n"
        f"Loaded again, it is within {difference:.1g} of the eager model at the batch sizes "
        f"{', '.join(map(str, exporting.CHECKED_AT))}."
    )
