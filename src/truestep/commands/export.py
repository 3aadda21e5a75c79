"""The `export` command."""

from functools import partial
from pathlib import Path

from truestep.distributed.ranks import Ranks
from truestep.inference.exporters import CHECKED_AT, export_model, sidecar_of
from truestep.inference.pretrained import export_pretrained
from truestep.run.components import new_model
from truestep.run.saved_run import open_saved_run
from truestep.storage.checkpoint_files import find_checkpoint
from truestep.storage.files import output_file
from truestep.utils.console import say
from truestep.utils.environment import expanded
from truestep.utils.formatting import nearby


def export(run: Path, format: str, out: Path, checkpoint: str | None, code: str) -> None:
    if format == "hf":
        _export_folder(run, expanded(out).absolute(), checkpoint, code)
        return
    out = output_file(out, find_checkpoint(run, checkpoint))
    with open_saved_run(run, checkpoint, "cpu", code) as (trained, _, _):
        difference = export_model(trained, format, out)
    sizes = ", ".join(map(str, CHECKED_AT))
    say(f"Wrote {nearby(out)}, with its preprocessing and labels in {sidecar_of(out).name}.")
    say(f"Loaded again, it is within {difference:.1g} of the eager model at batch sizes {sizes}.")


def _export_folder(run: Path, out: Path, checkpoint: str | None, code: str) -> None:
    with open_saved_run(run, checkpoint, "cpu", code) as (trained, config, _):
        call = export_pretrained(trained, out, partial(new_model, config, trained.spec, Ranks()))
    say(f"Wrote {nearby(out)}. Loaded again, it has the trained weights. To use it:\n  {call}")
