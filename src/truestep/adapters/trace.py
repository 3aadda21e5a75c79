"""Recording the calls of a model's modules, with what they take and give."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.utils.tensors import is_dense, tensors_in


@dataclass
class Call:
    """One call of a module."""

    name: str
    module: nn.Module
    inputs: list[Any]  # what was kept of each tensor
    outputs: list[Any] = field(default_factory=list)

    @property
    def place(self) -> str:
        """Name the module for a message."""
        kind = type(self.module).__name__.removeprefix("FSDP")
        return f"{self.name} ({kind})" if self.name else f"the model's own forward ({kind})"


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)  # as they ended: inner modules come first
    running: list[Call] = field(default_factory=list)  # after an exception, where it was raised
    on_boundary: Callable[[], None] = lambda: None  # just before `running` changes


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()  # a later in-place operation must not rewrite the record


def root_mean_square(tensor: Tensor) -> Tensor:
    """Reduce a float tensor to one number, where copies of activations would be too large."""
    return tensor.detach().float().square().mean().sqrt() if tensor.is_floating_point() else tensor


@contextmanager
def tracing(model: nn.Module, keep: Callable[[Tensor], Any] = _snapshot) -> Iterator[Trace]:
    """Record every call of the model's modules. `keep` says what to record of each tensor."""
    trace = Trace()

    def kept(value: Any) -> list[Any]:
        return [keep(tensor) for tensor in tensors_in(value) if is_dense(tensor)]

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        trace.on_boundary()
        trace.running.append(Call(name, module, kept((args, kwargs))))

    def leave(module: nn.Module, _args: Any, outputs: Any) -> None:
        trace.on_boundary()
        while trace.running[-1].module is not module:  # its forward has caught an exception
            trace.running.pop()
        call = trace.running.pop()
        call.outputs = kept(outputs)
        trace.calls.append(call)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                on_enter = partial(enter, name)
                hooks.enter_context(module.register_forward_pre_hook(on_enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield trace
