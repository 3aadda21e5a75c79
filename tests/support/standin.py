"""A second device on a CPU build of torch, whose tensors wrap CPU tensors.

As a GPU does, it refuses mixed devices, .numpy(), what can't be pinned and, if asked, float64. It
counts the waits for the host. Importing this registers it for good, so it needs its own process.
"""

import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten, NAME, CPU = torch.ops.aten, "standin", torch.device("cpu")
state = types.SimpleNamespace(has_float64=True, waits=0)
MAY_MIX = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
WAIT = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.equal.default,
    aten.masked_select.default,
}


class DeviceModule(_DummyBackendModule):
    """Its random numbers come from the CPU's generator."""

    def manual_seed(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def synchronize(self, device=None):
        pass

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(total_memory=2**30)

    def max_memory_allocated(self, device=None):
        return 2**20

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, DeviceModule())
DEVICE = torch.device(NAME, 0)


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64 and not state.has_float64:
            raise TypeError("The stand-in has no float64.")
        layout = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):  # Module.to then swaps tensors, and keeps ties
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Held(parts["inner"])

    def __repr__(self):
        return f"Held({self.inner})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def dispatch(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_here, target = any(isinstance(t, Held) for t in tensors), kwargs.get("device")
    writes_here = reads_here if target is None else target.type == NAME
    if not (reads_here or writes_here):
        return op(*args, **kwargs)
    is_copy = op is aten.copy_.default
    strays = [tensor for tensor in tensors if not isinstance(tensor, Held) and tensor.ndim]
    if reads_here and strays and not is_copy and (op not in MAY_MIX or strays[0] is args[0]):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    state.waits += op in WAIT or not writes_here or (is_copy and not isinstance(args[0], Held))

    plain, named = tree_map(lambda t: t.inner if isinstance(t, Held) else t, (args, kwargs))
    out = op(*plain, **(named if target is None else named | {"device": CPU}))
    if not writes_here or out is None:
        return out
    if is_copy:
        return args[0]
    out = tree_map(lambda t: Held(t) if isinstance(t, torch.Tensor) else t, out)
    return return_and_correct_aliasing(op, args, kwargs, out) if reads_here else out


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def _empty_strided(size, stride, dtype=None, **_):
    return Held(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    target.inner.copy_(source)
    return target


def _pin_memory(tensor):
    if isinstance(tensor, Held) or tensor.is_sparse:
        raise RuntimeError("only dense CPU tensors can be pinned")
    # As PyTorch pins, which fails if elements share their memory.
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


torch.Tensor.pin_memory = _pin_memory

# These are reached below the dispatch mode.
kernels = torch.library.Library("aten", "IMPL")
for name, kernel in {
    "empty_strided": _empty_strided,
    "empty.memory_format": lambda size, dtype=None, **_: Held(torch.empty(size, dtype=dtype)),
    "_copy_from": _copy_from,
    "convolution_overrideable": lambda *args: dispatch(aten.convolution.default, args, {}),
}.items():
    kernels.impl(name, kernel, "PrivateUse1")
autocast = torch.library.Library("_", "IMPL")  # it casts nothing here, but the scaler runs
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
