"""Weights & Biases."""

import html
import logging
import netrc
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import wandb

from truestep.observer import Observer
from truestep.observers.samples import decoded
from truestep.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

EXIT_CODES = {"failed": 1, "diverged": 3, "interrupted": 75}  # wandb shows only 0 as finished
SECONDS_TO_CONNECT = 20
DEFAULT_PROJECT = "truestep"


def is_logged_in(server: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        # By its path, or the module would refuse a file that others can read.
        file = os.environ.get("NETRC") or str(Path.home() / ".netrc")
        return urlparse(server).netloc in netrc.netrc(file).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class WandbLogger(Observer):
    def __init__(self, folder: RunFolder, name: str, mode: str, **labels: Any) -> None:
        self._folder = folder
        known = wandb.setup(wandb.Settings(silent=True)).settings
        mode = known.mode if mode == "auto" else mode  # WANDB_MODE, or `wandb offline`
        if labels["project"] == DEFAULT_PROJECT:
            labels["project"] = known.project or DEFAULT_PROJECT  # WANDB_PROJECT
        if mode == "online" and not is_logged_in(known.base_url):
            problem = "you are not logged in (`wandb login`)"
            log.warning(f"wandb: {problem}, so this run is logged offline.")
            mode = "offline"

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
            log.warning(f"wandb can't be reached, so this run is logged offline. {error}")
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
            if isinstance(value := decoded(sample), str):
                media[f"{group}/{name}"] = wandb.Html(f"<pre>{html.escape(value)}</pre>")
            else:
                media[f"{group}/{name}"] = wandb.Image(value)
        if media:
            self._run.log({"step": step, **media})

    def on_end(self, summary: Mapping[str, Any]) -> None:
        status = summary["status"]
        of_best = self._folder.final_details().get("samples", {})
        self.on_samples(summary["step"], of_best, "samples_of_best")
        if pictures := sorted(self._folder.path.glob("*.png")):
            images = {f"report/{path.stem}": wandb.Image(str(path)) for path in pictures}
            self._run.log({"step": summary["step"], **images})
        best = {f"best/{key}": value for key, value in summary["best"].items()}
        outcome = {key: summary[key] for key in ("status", "reason", "train_seconds")}
        self._run.summary.update(outcome | best | summary["test"])
        if status in ("failed", "diverged"):
            self._run.tags = (*(self._run.tags or ()), status)
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(EXIT_CODES.get(status, 0))
