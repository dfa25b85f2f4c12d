"""A GPU without a card: tensors that compute on the CPU, and follow CUDA's rules.

Mixed devices raise, CUDA's own autocast picks the dtypes, and launches and waits are counted. To Python these
tensors are on cuda:0. To torch's C++ they are on the "xla" device, which CUDA's autocast accepts, and for
which autograd asks no driver for streams.
"""

import ctypes
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

GPU, CPU, XLA = torch.device("cuda", 0), torch.device("cpu"), torch.device("xla", 0)
XLA_TYPE, META_TYPE = 9, 14  # in c10::DeviceType

COMPOSITE = DispatchKey.CompositeImplicitAutograd
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# The host reads a value, a size or an error code.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}


@dataclass
class Counts:
    """By the line of aptdet that caused them."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)

    def clear(self):
        self.launches.clear()
        self.waits.clear()


class GpuTensor(Tensor):
    device, is_cuda = GPU, True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        autocast = DispatchKeySet(DispatchKey.AutocastCUDA)
        tensor = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=host.dtype, device=XLA, _extra_dispatch_keys=autocast
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} ran outside emulated_gpu(), or on another thread")

    def __repr__(self):
        return f"GpuTensor({self.host})"

    def tolist(self):
        return self.cpu().tolist()


class _RenameDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def rename(value):
            return XLA if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func is torch.device:
            return func(*args, **kwargs or {})
        return func(*map(rename, args), **{name: rename(value) for name, value in (kwargs or {}).items()})


class _Kernels(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not any(isinstance(leaf, GpuTensor) or _is_xla(leaf) for leaf in leaves):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):  # under inference_mode
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)

        if _check_devices(name, args, kwargs, tensors) or name in WAITING:
            self.counts.waits[f"{_line()} {name}"] += 1
        if not func.is_view and name not in NO_KERNEL:
            self.counts.launches[_line()] += 1
        result = _compute(func, name, *tree_map(_on_host, (args, kwargs)))
        if kwargs.get("device") == CPU:
            return result
        written = {id(_on_host(tensor)): tensor for tensor in tensors if func._schema.is_mutable}
        with torch.inference_mode(args[0].is_inference()) if func.is_view else ExitStack():
            return tree_map_only(
                Tensor, lambda x: written[id(x)] if id(x) in written else GpuTensor(x), result
            )


def _is_xla(value):
    return isinstance(value, torch.device) and value.type == XLA.type


def _on_host(value):
    return value.host if isinstance(value, GpuTensor) else CPU if _is_xla(value) else value


def _check_devices(name, args, kwargs, tensors):
    """Raises where CUDA would. Returns whether the call waits, for a copy or for the size of a selection."""
    strays = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor) and tensor.ndim]
    if name == "_to_copy":
        crosses = "device" in kwargs and _is_xla(kwargs["device"]) != isinstance(args[0], GpuTensor)
        return (
            crosses and args[0].numel() > 0 and not (kwargs.get("non_blocking") and _is_xla(kwargs["device"]))
        )
    if name == "copy_":
        return bool(strays) or not isinstance(args[0], GpuTensor)
    waits = False
    if name in INDEXING and isinstance(args[0], GpuTensor):
        indices = [index for index in args[1] if index is not None]
        fills = name != "index" and not args[2].ndim and not isinstance(args[2], GpuTensor)  # masked_fill
        waits = any(not isinstance(i, GpuTensor) or (i.dtype == torch.bool and not fills) for i in indices)
        strays = [stray for stray in strays if not any(stray is index for index in indices)]
    elif name.endswith("_like") or name.startswith("new_"):
        strays = []
    if strays or kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} mixes devices, at {_line()}")
    return waits


def _compute(func, name, args, kwargs):
    if name not in PRODUCTS:
        return func(*args, **kwargs)
    # In float32 and rounded at the end, as on tensor cores. Most CPUs are very slow in 16 bits.
    dtype, *others = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    if others:
        raise RuntimeError(f"{name} mixes dtypes, at {_line()}")
    wide = tree_map_only(Tensor, lambda x: x.to(torch.promote_types(dtype, torch.float32)), args)
    return tree_map_only(Tensor, lambda x: x.to(dtype), func(*wide, **kwargs))


def _line():
    frame = sys._getframe()
    while frame and "aptdet_cli/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('aptdet_cli/')[2]}:{frame.f_lineno}" if frame else "?"


def _device_guards():
    """torch's table of them. A device type without an entry cannot be used at all."""
    try:
        library = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
        return (ctypes.c_void_p * (META_TYPE + 1)).in_dll(
            library, "_ZN3c104impl26device_guard_impl_registryE"
        )
    except (OSError, ValueError) as error:
        pytest.skip(f"this torch cannot emulate a GPU: {error}")


@contextmanager
def emulated_gpu(bfloat16=True):
    """Within this, and on this thread, `GPU` is a device. Without `bfloat16` it is an older card."""
    counts, guards = Counts(), _device_guards()
    torch.ones((), requires_grad=True).backward()  # autograd counts the devices once, and must not see ours
    with ExitStack() as stack:
        stack.callback(guards.__setitem__, XLA_TYPE, guards[XLA_TYPE])
        guards[XLA_TYPE] = guards[META_TYPE]  # which does nothing
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(device=...) would pass the modes by
        for context in (
            mock.patch("torch.cuda.is_available", return_value=True),
            mock.patch("torch.cuda.is_bf16_supported", return_value=bfloat16),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
            mock.patch("torch.accelerator.current_accelerator", return_value=None),
            mock.patch("aptdet_cli.data.loading.count_workers", return_value=0),
            torch.autograd.set_multithreading_enabled(False),
            _RenameDevice(),
            _Kernels(counts),
        ):
            stack.enter_context(context)
        yield counts
