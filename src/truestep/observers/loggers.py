"""The options of `logger`: wandb and TensorBoard. One that fails must never cost the run.

Their libraries take seconds to import, and so are imported only when a logger starts.
"""

import base64
import html
import io
import shlex
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from textwrap import indent
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from truestep.observer import Observer
from truestep.storage.run_folder import RunFolder
from truestep.utils.concealing import conceal_override
from truestep.utils.console import log
from truestep.utils.options import Name, Names, OnResume, Option

PATIENCE_AT_END, PATIENCE_WHEN_STOPPED = 120, 8  # seconds
SECONDS_TO_CONNECT = 20
DEFAULT_PROJECT = "truestep"
EXIT_CODES = {"failed": 1, "diverged": 3, "interrupted": 75}  # wandb shows only 0 as finished


class LoggerConfig(Option):
    """The base of all logger options. By itself, it logs to the run folder only."""

    unmarked_keys: ClassVar[OnResume] = OnResume.FREE

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        return []


class WandbConfig(LoggerConfig):
    project: Name = DEFAULT_PROJECT
    entity: Name | None = None
    group: Name | None = None
    tags: Names = []
    mode: Literal["auto", "online", "offline"] = "auto"

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        settings: Any = self.model_dump() | {"name": name, "group": self.group or sweep}

        def start() -> WandbLogger:
            typed, sys.argv = sys.argv, list(map(conceal_override, sys.argv))  # which wandb records
            terminal, sys.stdin = sys.stdin, io.StringIO()  # or it would wait for a key there
            try:
                return WandbLogger(folder, **settings)
            finally:
                sys.argv, sys.stdin = typed, terminal

        return [GuardedLogger("wandb", start)]


class TensorBoardConfig(LoggerConfig):
    needs_extra: ClassVar[str | None] = "tensorboard"

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        return [GuardedLogger("TensorBoard", lambda: TensorBoardLogger(folder))]


class GuardedLogger(Observer):
    """Passes records and samples on to a logger. If that raises, it warns once and drops it."""

    def __init__(self, name: str, start: Callable[[], Observer]) -> None:
        self._name = name
        self._logger: Observer | None = None
        try:
            self._logger = start()
        except Exception as error:
            self._give_up(repr(error))

    def _give_up(self, why: str) -> None:
        self._logger = None
        log.warning(f"{self._name} failed and is now off ({why}). metrics.jsonl has everything.")

    def _forward(self, event: str, *arguments: Any) -> None:
        try:
            if self._logger is not None:
                getattr(self._logger, event)(*arguments)
        except Exception as error:
            self._give_up(repr(error))

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._forward("on_record", record)

    def on_samples(self, step: int, samples: Mapping[str, Any]) -> None:
        self._forward("on_samples", step, samples)

    def on_end(self, summary: Mapping[str, Any]) -> None:
        # In a thread, since a logger whose server is gone may wait for it without end.
        ending = threading.Thread(target=self._forward, args=("on_end", summary), daemon=True)
        ending.start()
        is_stopped = summary["status"] == "interrupted"
        ending.join(PATIENCE_WHEN_STOPPED if is_stopped else PATIENCE_AT_END)
        if ending.is_alive():
            self._give_up("it did not finish in time")


class WandbLogger(Observer):
    def __init__(self, folder: RunFolder, name: str, mode: str, **labels: Any) -> None:
        import wandb

        self._folder, self._image, self._html = folder, wandb.Image, wandb.Html
        known = wandb.setup(wandb.Settings(silent=True)).settings
        mode = known.mode if mode == "auto" else mode  # WANDB_MODE, or `wandb offline`
        if labels["project"] == DEFAULT_PROJECT:
            labels["project"] = known.project or DEFAULT_PROJECT  # WANDB_PROJECT

        def start(mode: Any) -> wandb.Run:
            timeout = SECONDS_TO_CONNECT if mode == "online" else 90
            return wandb.init(
                id=folder.record()["id"],  # the same after every resume
                resume="allow",
                reinit="create_new",
                name=name,
                config=folder.config(),
                dir=folder.path,
                mode=mode,
                settings=wandb.Settings(silent=True, console="off", init_timeout=timeout),
                **labels,
            )

        try:
            self._run = start(mode)
        except wandb.errors.Error as error:
            if mode != "online":
                raise
            problem = "wandb can't be reached"
            if isinstance(error, wandb.errors.UsageError):
                problem = "wandb: you are not logged in (`wandb login`)"
            log.warning(f"{problem}, so this run is logged offline. {error}")
            wandb.teardown()  # its service still holds this run's id
            self._run = start("offline")
        # wandb drops a line for an earlier step of its own, and a resumed run repeats some.
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            files = shlex.quote(str(Path(self._run.dir).parents[1]))
            log.info(f"wandb is offline. To upload the run: wandb sync {files}/offline-run-*")
        elif self._run.url:
            log.info(f"wandb: {self._run.url}")

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._run.log(dict(record))

    def on_samples(self, step: int, samples: Mapping[str, Any], group: str = "samples") -> None:
        media: dict[str, Any] = {}
        for name, sample in samples.items():
            if isinstance(value := _decoded(sample), str):
                media[f"{group}/{name}"] = self._html(f"<pre>{html.escape(value)}</pre>")
            else:
                media[f"{group}/{name}"] = self._image(value)
        if media:
            self._run.log({"step": step, **media})

    def on_end(self, summary: Mapping[str, Any]) -> None:
        status = summary["status"]
        of_best = self._folder.final_details().get("samples", {})
        self.on_samples(summary["step"], of_best, "samples_of_best")
        if figures := self._folder.figures():
            images = {f"report/{path.stem}": self._image(str(path)) for path in figures}
            self._run.log({"step": summary["step"], **images})
        best = {f"best/{key}": value for key, value in summary["best"].items()}
        outcome = {key: summary[key] for key in ("status", "reason", "train_seconds")}
        self._run.summary.update(outcome | best | summary["test"])
        if status in ("failed", "diverged"):
            self._run.tags = (*(self._run.tags or ()), status)
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(EXIT_CODES.get(status, 0))


class TensorBoardLogger(Observer):
    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        done = max((record["step"] for record in folder.metrics()), default=0)
        # TensorBoard hides what an earlier start logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=done + 1)
        config = folder.config_file.read_text("utf-8")
        self._writer.add_text("config", f"```\n{config}```", done + 1)

    def on_record(self, record: Mapping[str, Any]) -> None:
        for key, value in record.items():
            if key != "step":
                self._writer.add_scalar(key, value, record["step"])

    def on_samples(self, step: int, samples: Mapping[str, Any], group: str = "samples") -> None:
        for name, sample in samples.items():
            if isinstance(value := _decoded(sample), str):
                # Indented, or it would be read as Markdown.
                self._writer.add_text(f"{group}/{name}", indent(value, "    "), step)
            else:
                self._writer.add_image(f"{group}/{name}", np.array(value), step, dataformats="HWC")

    def on_end(self, summary: Mapping[str, Any]) -> None:
        step = summary["step"]
        self.on_record({"step": step, **summary["test"]})
        self.on_samples(step, self._folder.final_details().get("samples", {}), "samples_of_best")
        for path in self._folder.figures():
            with Image.open(path) as figure:
                pixels = np.asarray(figure.convert("RGB"))
            self._writer.add_image(f"report/{path.stem}", pixels, step, dataformats="HWC")
        self._writer.add_text("status", summary["status"], step)
        self._writer.close()


def _decoded(sample: Mapping[str, str]) -> str | Image.Image:
    """Return the text or the image of one of a task's samples, as the run folder stores it."""
    if "text" in sample:
        return sample["text"]
    return Image.open(io.BytesIO(base64.b64decode(sample["png"]))).convert("RGB")
