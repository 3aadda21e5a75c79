"""What the fork server imports once, so that the processes that it forks don't have to."""

import gc
import importlib

MODULES = [
    "torch._dynamo",  # every optimizer imports it
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.launcher",
    "torch.distributed.optim",
    "truestep.api",
    "truestep.commands.cli",
    "truestep.commands.train",
    "truestep.config.compose",
    "support.forked",
]

gc.disable()
for name in MODULES:
    importlib.import_module(name)
gc.freeze()
gc.enable()
