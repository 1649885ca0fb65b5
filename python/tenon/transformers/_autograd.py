"""Keeps autograd from taking an output for a constant when the caller's input wants a gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, output: Tensor, _source: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError("backward: an accelerated model has no gradients, expected inference only")


def without_gradient(output: Tensor, source: Tensor | None) -> Tensor:
    """Return `output`, such that a backward pass through it to `source` raises."""
    if source is not None and source.requires_grad and torch.is_grad_enabled():
        output = _tie(output, source)
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tie(output: Tensor, source: Tensor) -> Tensor:
    """The compiler would trace the backward pass, and meet the error at once."""
    tied: Tensor = _NoGradient.apply(output, source)
    return tied
