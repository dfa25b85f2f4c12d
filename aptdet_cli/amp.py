"""Sixteen-bit arithmetic, on the devices where it is faster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


def mixed_precision(device: torch.device, on_cpu: bool = False) -> torch.autocast:
    """For training. On a GPU: bfloat16 where the card has it, and float16 on older ones."""
    on_gpu = device.type == "cuda"
    older = on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
    enabled = on_gpu or (on_cpu and _cpu_has_bfloat16(device))
    return torch.autocast("cuda" if on_gpu else "cpu", torch.float16 if older else torch.bfloat16, enabled)


def _cpu_has_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def keep_in_float32(module: nn.Module) -> None:
    """Exempt a module of one input from autocast."""

    def forward(self: nn.Module, values: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            return type(self).forward(self, values.float())

    module.forward = MethodType(forward, module)


@contextmanager
def frozen_precision(device: torch.device) -> Iterator[None]:
    """For work that needs no gradient: float16 on a GPU, and bfloat16 on a CPU that has it."""
    cpu = torch.cpu.get_capabilities()
    if device.type == "cuda":
        with torch.autocast("cuda", torch.float16):
            yield
    elif _cpu_has_bfloat16(device):
        with torch.autocast("cpu", torch.bfloat16), nullcontext() if cpu["amx_bf16"] else _HeadByHead():
            yield
    else:
        yield


class _HeadByHead(TorchFunctionMode):
    """Attention as plain products. Without AMX, torch's fused kernel gains nothing from bfloat16."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = len(args) == 3 and not any(isinstance(value, Tensor) or value for value in kwargs.values())
        if func is not scaled_dot_product_attention or not plain:
            return func(*args, **kwargs)
        queries, keys, values = (part.flatten(0, -3).bfloat16() for part in args)  # [B * heads, n, d]
        heads = zip(queries * queries.shape[2] ** -0.5, keys.mT.contiguous(), values, strict=True)
        mixed = [(query @ key).softmax(dim=1) @ value for query, key, value in heads]
        return torch.stack(mixed).unflatten(0, args[0].shape[:-2])
