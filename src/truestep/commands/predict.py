"""The `predict` command."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from truestep.console import say
from truestep.contracts import Batch
from truestep.data.paths import existing_path
from truestep.data.text import read_new_text
from truestep.errors import UsageError
from truestep.formatting import counted, nearby
from truestep.inference import outputs
from truestep.inference.inputs import unlabelled_examples
from truestep.run.saved_run import open_saved_run
from truestep.storage.files import output_file


def predict(
    run: Path,
    source: str,
    out: Path,
    layer: str | None,
    checkpoint: str | None,
    device: str,
    **sampling: Any,
) -> None:
    path, out = Path(source).expanduser().absolute(), output_file(out, source)
    suffix = out.suffix.lower()
    with open_saved_run(run, checkpoint, device) as (trained, _, _):
        is_text = trained.spec.kind == "text"
        if suffix not in (".csv", ".npy") and (layer or not is_text):
            raise UsageError(
                f"--out must end in .csv (predictions) or .npy (raw outputs), not {out.name}."
            )
        files: list[Path] = []
        batches: Iterable[Batch]
        if is_text:
            is_file = os.path.isfile(path)  # noqa: PTH113 (a prompt may be too long for a path)
            prompt = read_new_text(path, trained.spec) if is_file else source
            tokens = outputs.prompt_tokens(prompt, trained)
            if suffix != ".npy" and not layer:
                outputs.write_continuation(out, trained, tokens, **sampling)
                say(f"Wrote {counted(sampling['length'], 'new token')} to {out}.")
                return
            window = tokens[-trained.spec.encoding["context"] :]
            batches = [outputs.as_batch(torch.tensor([window]))]
        else:
            examples, files = unlabelled_examples(existing_path(str(path), "INPUT"), trained.spec)
            batches = trained.batches(examples)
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
