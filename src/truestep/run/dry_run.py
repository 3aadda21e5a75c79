"""A config built in one process and without a run folder, as often as a check needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import torch

from truestep.adapters.model_usage import measure_pass
from truestep.adapters.probe import Probe
from truestep.config.schema import Config, parse_config
from truestep.data.spec import Data
from truestep.distributed.ranks import Ranks
from truestep.engine.loop import Trainer
from truestep.errors import UsageError
from truestep.run import components
from truestep.utils import randomness
from truestep.utils.devices import choose_device, choose_threads, global_switches
from truestep.utils.options import CustomOption
from truestep.utils.signals import StopRequest
from truestep.utils.user_code import working_in


class DryRun:
    """It trains at the peak rate from the first update on."""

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

    def _load_data(self) -> Data:
        config = self.config
        data = components.load_data(config)
        return config.debug.restrict(data, config.trainer.batch_size, config.seed)

    @cached_property
    def data(self) -> Data:
        return self._load_data()

    def new_probe(self, data: Data | None = None) -> Probe:
        config, data = self.config, data or self.data
        task_settings = config.task.settings(data)
        randomness.seed_all(config.seed, self._ranks.device)
        model = config.model.build(data.spec)
        task = config.task.build(data.spec, task_settings)
        return components.prepare(config, data, model, task, self._ranks, ExitStack())

    @contextmanager
    def new_trainer(self) -> Iterator[Trainer]:
        config, threads = self.config, self.config.trainer.threads
        # The user's own data is made again, since that too may differ between two runs.
        data = self._load_data() if isinstance(config.data, CustomOption) else self.data
        probe = self.new_probe(data)
        with ExitStack() as cleanup:
            if threads == "auto":
                on_cpu = self._ranks.device.type == "cpu"
                threads = choose_threads(measure_pass(probe).work if on_cpu else None)
            torch.set_num_threads(threads)
            replica = components.replicate(config, probe, self._ranks, cleanup)
            optimizer = config.optimizer.build(replica)
            yield components.build_trainer(
                config, probe.data, replica, probe.task, optimizer, cleanup, StopRequest()
            )
