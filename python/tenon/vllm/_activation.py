"""Gated activations."""

import functools
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SiluAndMulWithClamp, SituAndMul

import tenon
from tenon.vllm._passes import require_no_stock_quantiser
from tenon.vllm._support import Site, as_rows, replace_forward, require_stock_forward, sigmoid_gate


def owns(layer: nn.Module, site: Site) -> bool:
    return any(kind.__module__ == activation.__name__ for kind in type(layer).__mro__)


def take(layer: Any, site: Site) -> str:
    kind = require_stock_forward(layer, SiluAndMul, GeluAndMul, SiluAndMulWithClamp, SituAndMul)
    require_no_stock_quantiser(site)
    options: dict[str, Any] = {"activation": "silu"}
    if kind is GeluAndMul:
        options = {"activation": "gelu_tanh" if layer.approximate == "tanh" else "gelu"}
    elif kind is SiluAndMulWithClamp:
        options = {"activation": sigmoid_gate(layer.alpha, layer.beta), "limit": layer.swiglu_limit}
    elif kind is SituAndMul:
        options = {"activation": "situ", "beta": layer.beta, "linear_beta": layer.linear_beta or 0.0}
    replace_forward(layer, functools.partial(_forward, options))
    return f"gated_activation ({options['activation']})"


def _forward(options: dict[str, Any], x: Tensor) -> Tensor:
    return tenon.gated_activation(as_rows(x), **options)
