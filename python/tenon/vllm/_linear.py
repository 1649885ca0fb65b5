"""16-bit linear layers and the language-model head. Their weights stay as the checkpoint has them."""

from typing import cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

import tenon
from tenon.vllm._card import card
from tenon.vllm._releases import check_overrides
from tenon.vllm._support import Site, as_rows, require, require_half, require_timed_or_enabled

# On an H100 the portable kernel beats cuBLAS up to this many rows. At prefill it is slower.
_STREAMED_ROWS = 16


def _linear_or_blas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() > _STREAMED_ROWS * x.shape[-1]:
        return nn.functional.linear(x, weight, bias)
    return tenon.linear(x, weight, bias)


# vLLM compiles one graph for all batch sizes, so a choice by rows must hide inside an operator.
_library = torch.library.Library("tenon_vllm", "FRAGMENT")
_library.define("linear_or_blas(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear_or_blas", _linear_or_blas, "CompositeExplicitAutograd")
_library.impl("linear_or_blas", lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")


class _Product:
    uses_blas = False
    out_dtype: torch.dtype | None = None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Keep the weight, which vLLM's method would repack on a CPU."""

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.uses_blas:
            return cast(Tensor, torch.ops.tenon_vllm.linear_or_blas(as_rows(x), layer.weight, bias))
        return tenon.linear(as_rows(x), layer.weight, bias, out_dtype=self.out_dtype)


# vLLM asks `isinstance` whether a layer is quantised, so these keep its classes as bases.
class TenonLinearMethod(_Product, UnquantizedLinearMethod):
    pass


class TenonHeadMethod(_Product, UnquantizedEmbeddingMethod):
    pass


_METHODS = {UnquantizedLinearMethod: TenonLinearMethod, UnquantizedEmbeddingMethod: TenonHeadMethod}
# Methods that add kernels for a few shapes to one of those, and keep its weight.
_OWN_KERNELS = (
    "KimiK3LowLatencyLinearMethod",
    "KimiK3LowLatencyEmbeddingMethod",
    "GLM52LowLatencyLinearMethod",
)
# With these on, a router makes its fp32 logits by itself, and never calls its method.
_ROUTER_KERNELS = ("allow_cublas_router_gemm", "allow_ll_bf16_gemm")


def register() -> None:
    check_overrides(*_METHODS.values())


def owns(layer: nn.Module, site: Site) -> bool:
    is_product = isinstance(layer, LinearBase | ParallelLMHead)
    if type(layer) is VocabParallelEmbedding:  # Some tied models, such as Gemma, have it in place of a head.
        kinds = set(map(type, site.model.modules()))
        is_product = LogitsProcessor in kinds and ParallelLMHead not in kinds
    return is_product and isinstance(layer.quant_method, tuple(_METHODS))


def take(layer: LinearBase, site: Site) -> str:
    method, model = type(layer.quant_method), site.config.model_config
    asked = site.config.kernel_config.linear_backend
    require(asked == "auto", f"{asked} was asked for")
    if method.__name__ in _OWN_KERNELS:
        require_timed_or_enabled("linear")
        method = type(layer.quant_method).__bases__[-1]
    require(method in _METHODS, f"it has its own {method.__name__}")
    require(layer.weight.dim() == 2, "its weight is not a matrix")
    require_half(layer.weight.dtype, "its weight")
    is_head = not isinstance(layer, LinearBase)
    require(not is_head or model.head_dtype == model.dtype, "head_dtype is not the model's type")
    router_kernels = [name for name in _ROUTER_KERNELS if getattr(layer, name, False)]
    require(not (router_kernels and card().is_portable), "vLLM's router makes fp32 logits by itself")
    for name in router_kernels:
        setattr(layer, name, False)
    layer.quant_method = _METHODS[method]()
    layer.quant_method.uses_blas = card().is_portable
    if isinstance(layer, GateLinear):
        layer.quant_method.out_dtype = layer.out_dtype
    return f"linear; the vendor's BLAS above {_STREAMED_ROWS} rows" if card().is_portable else "linear"
