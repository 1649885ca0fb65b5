"""Gated activations."""

import functools
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SiluAndMulWithClamp, SituAndMul

import tenon
from tenon.vllm._support import as_rows, require, require_stock_forward

# The (alpha, beta) of g * sigmoid(alpha * g) * (u + beta) that Tenon has a function for.
_SIGMOID_GATES = {(1.0, 0.0): "silu", (1.702, 1.0): "swiglu"}


def matches(layer: nn.Module) -> bool:
    return any(kind.__module__ == activation.__name__ for kind in type(layer).__mro__)


def take(layer: Any, config: VllmConfig) -> str:
    kind = require_stock_forward(layer, SiluAndMul, GeluAndMul, SiluAndMulWithClamp, SituAndMul)
    options: dict[str, Any] = {"activation": "silu"}
    if kind is GeluAndMul:
        options = {"activation": "gelu_tanh" if layer.approximate == "tanh" else "gelu"}
    elif kind is SiluAndMulWithClamp:
        options = {"activation": sigmoid_gate(layer.alpha, layer.beta), "limit": layer.swiglu_limit}
    elif kind is SituAndMul:
        options = {"activation": "situ", "beta": layer.beta, "linear_beta": layer.linear_beta or 0.0}
    layer._forward_method = functools.partial(_forward, **options)
    return f"gated_activation ({options['activation']})"


def sigmoid_gate(alpha: float, beta: float) -> str:
    require((alpha, beta) in _SIGMOID_GATES, f"Tenon has no SwiGLU with alpha {alpha} and beta {beta}")
    return _SIGMOID_GATES[alpha, beta]


def _forward(x: Tensor, **options: Any) -> Tensor:
    return tenon.gated_activation(as_rows(x), **options)
