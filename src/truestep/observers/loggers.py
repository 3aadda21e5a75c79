"""The options of `logger`. One that fails must never cost the run."""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from truestep.observer import Observer
from truestep.storage.run_folder import RunFolder
from truestep.utils.options import Name, Names, OnResume, Option

log = logging.getLogger(__name__)

PATIENCE_AT_END, PATIENCE_WHEN_STOPPED = 120, 8  # seconds


class LoggerConfig(Option):
    """By itself, no logger besides the run folder."""

    unmarked_keys: ClassVar[OnResume] = OnResume.FREE

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        return []


class WandbConfig(LoggerConfig):
    project: Name = "truestep"
    entity: Name | None = None
    group: Name | None = None
    tags: Names = []
    mode: Literal["auto", "online", "offline"] = "auto"

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        from truestep.observers.wandb import WandbLogger

        settings: dict[str, Any] = self.model_dump()
        settings |= {"name": name, "group": self.group or sweep}
        return [GuardedLogger("wandb", lambda: WandbLogger(folder, **settings))]


class TensorBoardConfig(LoggerConfig):
    needs_extra: ClassVar[str | None] = "tensorboard"

    def build(self, folder: RunFolder, name: str, sweep: str | None) -> list[Observer]:
        from truestep.observers.tensorboard import TensorBoardLogger

        return [GuardedLogger("TensorBoard", lambda: TensorBoardLogger(folder))]


class GuardedLogger(Observer):
    """Passes events on until the logger raises, and then says so once and drops it."""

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

    def _tell(self, event: str, *arguments: Any) -> None:
        try:
            if self._logger is not None:
                getattr(self._logger, event)(*arguments)
        except Exception as error:
            self._give_up(repr(error))

    def on_start(self, step: int, total_steps: int) -> None:
        self._tell("on_start", step, total_steps)

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._tell("on_record", record)

    def on_samples(self, step: int, samples: Mapping[str, Any]) -> None:
        self._tell("on_samples", step, samples)

    def on_end(self, summary: Mapping[str, Any]) -> None:
        # In a thread, since a logger whose server is gone may wait for it without end.
        ending = threading.Thread(target=self._tell, args=("on_end", summary), daemon=True)
        ending.start()
        is_stopped = summary["status"] == "interrupted"
        ending.join(PATIENCE_WHEN_STOPPED if is_stopped else PATIENCE_AT_END)
        if ending.is_alive():
            self._give_up("it did not finish in time")
