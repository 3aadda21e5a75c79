"""What a plain reference to a weight, as in a list, points at once FSDP has replaced the weight."""

from typing import Any

from torch import nn

from truestep.errors import UsageError
from truestep.tensors import tensors_in

MEND = "Use distributed=zero or ddp, under which this run can resume too."


class StaleWeight(nn.Parameter):
    """It never trains, so any use of its values stops the run."""

    stands_for: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs or {})
        if next(tensors_in(result), None) is None:  # a shape or a type is still right
            return result
        stale = next(one for one in tensors_in((args, kwargs)) if isinstance(one, cls))
        raise UsageError(
            f"distributed=fsdp has replaced {stale.stands_for} by a sharded parameter, but the "
            f"model or the task uses a reference to the old one. Read it from its module. {MEND}"
        )
