"""truestep's public Python surface is `__all__`. Every other name may change between releases."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truestep.errors import UsageError

if TYPE_CHECKING:
    from truestep.api import Result, fit, load
    from truestep.observer import Observer
    from truestep.task import Batch, Task

__all__ = ["Batch", "Observer", "Result", "Task", "UsageError", "fit", "load"]


def __getattr__(name: str) -> Any:
    # On first use only, so that `truestep --help` doesn't wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'truestep' has no attribute {name!r}")
    home = {"Task": "task", "Batch": "task", "Observer": "observer"}.get(name, "api")
    return getattr(import_module(f"truestep.{home}"), name)
