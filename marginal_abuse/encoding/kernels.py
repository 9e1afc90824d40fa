"""Faster stand-ins for two of torch's CPU kernels. On other devices they are torch's own."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`functional.linear`, through oneDNN where that is faster than MKL."""
    plain = inputs.device.type == "cpu" and inputs.dtype == weight.dtype == torch.float32
    if plain and not torch.is_autocast_enabled("cpu") and not _tracing() and prefers_onednn():
        rows = OneDnnLinear.apply(inputs.flatten(0, -2), weight, bias)
        return rows.view(*inputs.shape[:-1], -1)
    return functional.linear(inputs, weight, bias)


def dropout(inputs: Tensor, rate: float) -> Tensor:
    """Training-time dropout that takes 16 random bits an element, seeded by torch's generator."""
    if inputs.device.type != "cpu" or not 0 < rate < 0.999 or _tracing():
        return functional.dropout(inputs, rate)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((inputs.numel() + 3) // 4).view(np.uint16)[: inputs.numel()]
    keep = torch.from_numpy((draws >= round(rate * 2**16)).view(np.uint8)).view(inputs.shape)
    return inputs * keep.to(inputs.dtype) * (1 / (1 - rate))


@cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. The choice is fixed, so runs repeat exactly."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in capabilities.get("cpu_name", "")
        and bool(capabilities.get("avx512_f"))
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


class OneDnnLinear(torch.autograd.Function):
    """A float32 linear layer on [rows, features], with all three products in oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        # oneDNN copies its left operand into row order, so that one should be the narrower.
        if gradient.shape[1] <= inputs.shape[1]:
            weight_gradient = _product(gradient.t(), inputs.t())
        else:
            weight_gradient = _product(inputs.t(), gradient.t()).t()
        return _product(gradient, weight.t()), weight_gradient, gradient.sum(0)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left · rightᵀ + bias."""
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, bias, "none", [], "")


def _tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
