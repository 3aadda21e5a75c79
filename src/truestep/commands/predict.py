"""The `predict` command."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from truestep.data.source import existing_path
from truestep.data.text.tokens import read_new_text
from truestep.errors import UsageError
from truestep.inference import outputs
from truestep.inference.inputs import unlabelled_examples
from truestep.inference.trained_model import TrainedModel
from truestep.run.saved_run import open_saved_run
from truestep.storage.files import output_file
from truestep.task import Batch
from truestep.utils.console import say
from truestep.utils.environment import expanded
from truestep.utils.formatting import counted, nearby


def predict(
    run: Path,
    source: str,
    out: Path,
    layer: str | None,
    checkpoint: str | None,
    device: str,
    code: str,
    **sampling: Any,
) -> None:
    out = output_file(out, source)
    suffix = out.suffix.lower()
    with open_saved_run(run, checkpoint, device, code) as (trained, _, _):
        if trained.spec.kind == "text" and suffix != ".npy" and not layer:
            outputs.write_continuation(out, trained, _prompt(source, trained), **sampling)
            say(f"Wrote {counted(sampling['length'], 'new token')} to {out}.")
            return
        if suffix not in (".csv", ".npy"):
            raise UsageError(
                f"--out must end in .csv (predictions) or .npy (raw outputs), not {out.name}."
            )
        batches, files = _batches(source, trained)
        values = outputs.outputs_of(trained, batches, layer)

    if suffix == ".npy":
        outputs.write_array(out, values)
    else:
        columns: dict[str, Any] = {"file": [str(nearby(file)) for file in files]} if files else {}
        if layer:
            columns |= outputs.numbered_columns(layer, values)
        else:
            columns |= outputs.prediction_columns(trained, values)
        outputs.write_table(out, columns)
    say(f"Wrote {counted(len(values), 'row')} to {nearby(out)}.")


def _batches(source: str, trained: TrainedModel) -> tuple[Iterable[Batch], list[Path]]:
    """Images come with their files, in the same order."""
    if trained.spec.kind == "text":
        window = _prompt(source, trained)[-trained.spec.encoding["context"] :]
        return [outputs.as_batch(torch.tensor([window]))], []
    path = existing_path(str(expanded(source)), "INPUT")
    examples, files = unlabelled_examples(path, trained.spec)
    return trained.batches(examples), files


def _prompt(source: str, trained: TrainedModel) -> list[int]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (a prompt may begin with ~)
    is_file = os.path.isfile(path)  # noqa: PTH113 (or be too long for a path)
    return outputs.prompt_tokens(read_new_text(path, trained.spec) if is_file else source, trained)
