"""The `export` command."""

from pathlib import Path

from truestep.console import say
from truestep.formatting import nearby
from truestep.inference.exporters import CHECKED_AT, export_model, sidecar_of
from truestep.run.saved_run import open_saved_run
from truestep.storage.checkpoint_files import find_checkpoint
from truestep.storage.files import output_file


def export(run: Path, format: str, out: Path, checkpoint: str | None) -> None:
    out = output_file(out, find_checkpoint(run, checkpoint))
    with open_saved_run(run, checkpoint, "cpu") as (trained, _, _):
        difference = export_model(trained, format, out)
    sizes = ", ".join(map(str, CHECKED_AT))
    say(f"Wrote {nearby(out)}, with its preprocessing and labels in {sidecar_of(out).name}.")
    say(f"Loaded again, it is within {difference:.1g} of the eager model at batch sizes {sizes}.")
