"""Recording the sums and constant factors of a forward pass, whose size may follow the width.

PyTorch's own operations show how a weight is used. A module's type wouldn't: a layer may hold its
weight transposed, and any code may multiply by another layer's.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.adapters.trace import Trace, tracing
from truestep.utils.tensors import tensors_in

# Of each product, the position of its first operand, whose last dimension is summed over.
PRODUCTS = dict.fromkeys(["mm", "bmm", "mv", "dot"], 0)
PRODUCTS |= dict.fromkeys(["addmm", "baddbmm", "addmv"], 1)
LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select")
COPIES = ("clone", "_to_copy", "_unsafe_view", "cat", "stack")


class Operations(TorchDispatchMode):
    """What one model did, by the name of the innermost module that was running."""

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        # The tensors that are weights, or views or copies of some, with the weights' names.
        self._weights: dict[Tensor, list[str]] = {w: [n] for n, w in model.named_parameters()}
        # For each weight and module, the length of each sum that it took part in. A lookup has 1.
        self.fan_ins = defaultdict[str, dict[str | None, list[int]]](lambda: defaultdict(list))
        self.sums = defaultdict[str | None, list[int]](list)  # the lengths of those without weights
        self.factors = defaultdict[str | None, list[float]](list)  # that multiply activations
        self.norms = defaultdict[str | None, list[int]](list)  # the lengths of the vectors

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        place = self._trace.running[-1].name if self._trace.running else None
        if func.is_view or name in COPIES:
            if names := self._weights_in(args[0]):
                self._weights |= dict.fromkeys(tensors_in(result), names)
        elif name in PRODUCTS:
            operands = args[PRODUCTS[name] :][:2]
            self._note_sum(place, operands, operands[0].shape[-1])
            self.factors[place].append((kwargs or {}).get("alpha", 1))
        elif name == "convolution":
            weight, is_transposed, groups = args[1], args[6], args[8]
            channels = weight.shape[0] // groups if is_transposed else weight.shape[1]
            self._note_sum(place, args[:2], channels * math.prod(weight.shape[2:]))
        elif name in LOOKUPS:
            for weight_name in self._weights_in(args[0]):
                self.fan_ins[weight_name][place].append(1)
        elif name in ("sum", "linalg_vector_norm") and args[0].requires_grad:
            lengths = self.sums if name == "sum" else self.norms
            lengths[place].append(args[0].numel() // (result.numel() or 1))
        elif name in ("mul", "div"):
            self._note_factor(place, *args[:2], divides=name == "div")
        return result

    def _weights_in(self, value: Any) -> list[str]:
        return [name for tensor in tensors_in(value) for name in self._weights.get(tensor, ())]

    def _note_sum(self, place: str | None, operands: Any, length: int) -> None:
        names = self._weights_in(operands)
        for name in names:
            self.fan_ins[name][place].append(length)
        if not names and any(operand.requires_grad for operand in operands):
            self.sums[place].append(length)

    def _note_factor(self, place: str | None, first: Any, second: Any, *, divides: bool) -> None:
        if _is_constant(first) and not divides:
            first, second = second, first
        if _is_constant(second) and torch.is_tensor(first) and first.requires_grad and second:
            self.factors[place].append(abs(1 / float(second) if divides else float(second)))


def _is_constant(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not (value.requires_grad or value.is_complex())
    return isinstance(value, int | float)


@contextmanager
def recording_operations(model: nn.Module) -> Iterator[Operations]:
    """Record what happens inside, with attention and recurrent layers taken apart into products."""
    with (
        tracing(model, keep=lambda _: None) as trace,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        torch.compiler.set_stance("force_eager"),
        Operations(model, trace) as operations,
    ):
        yield operations
