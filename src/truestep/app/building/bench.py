"""A config built up for examination, as often as a check needs a fresh one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch

from truestep import randomness
from truestep.app.building.assembly import assemble_trainer
from truestep.app.building.build import Given, load_data
from truestep.app.building.setup import Setup, choose_threads, set_up
from truestep.app.config.schema import Config, CustomData
from truestep.data.bundle import Data
from truestep.diagnose.doctor import examine, finding_from
from truestep.diagnose.subject import Finding
from truestep.engine.hardware import choose_device, global_switches
from truestep.engine.loop import Trainer
from truestep.engine.ranks import Ranks
from truestep.signals import StopRequest


class Bench:
    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        self._config = config
        self._ranks = Ranks(choose_device(config.device))
        cleanup.enter_context(global_switches(self._ranks.device, config.trainer.deterministic))
        cleanup.enter_context(randomness.aside(self._ranks.device))

    @cached_property
    def _data(self) -> Data:
        return load_data(self._config, Given())

    def _set_up(self, *, fresh_data: bool = False) -> Setup:
        data = load_data(self._config, Given()) if fresh_data else self._data
        return set_up(self._config, self._ranks, Given(), data)

    @contextmanager
    def new_trainer(self) -> Iterator[Trainer]:
        # The user's own data is made again, since that too may differ between two runs.
        setup = self._set_up(fresh_data=isinstance(self._config.data, CustomData))
        torch.set_num_threads(choose_threads(self._config, setup.subject().work(), None, None))
        with ExitStack() as cleanup:
            yield assemble_trainer(setup, cleanup, StopRequest())

    def examine(self) -> Iterator[tuple[str, list[Finding] | None]]:
        place, claim = "the data", "A batch loads"
        try:
            _ = self._data
            place, claim = "the model and the task", "The model can be built"
            subject = self._set_up().subject()
        except Exception as error:
            yield claim, [finding_from(error, place)]
        else:
            yield from examine(subject, self.new_trainer)
