"""A device that computes on the CPU, but like MPS has no float64 and does not mix with the CPU's tensors.

A process can have only one such device and never loses it, so this file is for scripts to import.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
_TAKE_HOST_TENSORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("the device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.on_host = values
        return tensor

    def tolist(self):
        return self.on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _run(op, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    may_mix = op in _TAKE_HOST_TENSORS or op is aten._to_copy.default
    if not may_mix and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"{op} got tensors on two devices")
    assert kwargs.get("generator") is None, f"{op} got the CPU's generator"
    host_args, host_kwargs = tree_map_only(OnDevice, lambda each: each.on_host, (args, kwargs))
    target = kwargs.get("device")
    result = op(*host_args, **host_kwargs | ({"device": "cpu"} if target else {}))
    if (target and target.type == "cpu") or (op is aten.copy_.default and args[0].is_cpu):
        return result
    if op is aten.resize_.default:
        args[0].data = OnDevice(result)
        return args[0]
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result))


def _empty(size, stride=None, *, dtype=None, **_):
    empty = torch.empty_strided(size, stride, dtype=dtype, device="cpu") if stride else None
    return OnDevice(torch.empty(size, dtype=dtype, device="cpu") if empty is None else empty)


# What `torch.tensor` calls, out of a dispatch mode's sight.
_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty, "PrivateUse1")
_library.impl("_copy_from", lambda source, to, non_blocking=False: to.on_host.copy_(source), "PrivateUse1")


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_for_device = (target := kwargs.get("device")) and target.type == DEVICE.type
        return _run(op, args, kwargs) if is_for_device else op(*args, **kwargs)


_Factories().__enter__()
