"""A config built in one process and without a run folder, as often as a check needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from truestep.adapters.probe import Probe
from truestep.config.schema import Config, parse_config
from truestep.data.spec import Data
from truestep.distributed.ranks import Ranks
from truestep.doctor.leak_checks import refuse_copying
from truestep.doctor.task_checks import refuse_misfits
from truestep.engine.loop import Trainer
from truestep.errors import UsageError
from truestep.run import components
from truestep.run.assembly import build_trainer, set_threads
from truestep.run.components import Objects
from truestep.utils import randomness
from truestep.utils.devices import choose_device, global_switches
from truestep.utils.options import CustomOption
from truestep.utils.signals import StopRequest
from truestep.utils.user_code import working_in


class DryRun:
    """Builds probes and trainers for the doctor. They train at the peak rate from the start."""

    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        if config.resume:
            raise UsageError("resume= is for train. To look at a run's weights, use init_from=.")
        plain = config.plain()
        plain |= {"scheduler": "constant", "distributed": "single"}
        plain["trainer"] |= {"compile": False, "ema_decay": None, "patience": None}
        self.config = parse_config(plain)
        self.config.check_launch(1)
        self.config.check_paths()
        self._ranks = Ranks(choose_device(config.device))
        cleanup.enter_context(working_in(Path.cwd()))
        cleanup.enter_context(global_switches(self._ranks.device, config.trainer.deterministic))
        cleanup.enter_context(randomness.forked(self._ranks.device))

    @cached_property
    def data(self) -> Data:
        return components.load_data(self.config)

    def _objects(self, data: Data) -> Objects:
        objects = components.build_objects(self.config, data, self._ranks, ExitStack())
        return objects.following(components.infer_plan(objects))

    def new_probe(self) -> Probe:
        probe = self._objects(self.data).probe().with_moments()
        refuse_copying(probe)
        return probe

    @contextmanager
    def new_trainer(self) -> Iterator[Trainer]:
        # The user's own data is made again, since that too may differ between two runs.
        is_users = isinstance(self.config.data, CustomOption)
        objects = self._objects(components.load_data(self.config) if is_users else self.data)
        recomputes = self.config.trainer.activation_checkpointing
        refuse_misfits(objects.probe().with_moments(), recomputes=recomputes)
        set_threads(objects)
        with ExitStack() as cleanup:
            yield build_trainer(objects, cleanup, StopRequest())
