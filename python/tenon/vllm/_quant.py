"""Puts Tenon's kernels first among vLLM's for int8 and fp8 linear layers, and fits them into its fusions.

Layers whose inputs stay in 16 bits go to `_packed_linear`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

import tenon
from tenon.vllm import _packed_linear
from tenon.vllm._passes import is_on
from tenon.vllm._releases import Declined, check_overrides, find
from tenon.vllm._scaled_kernels import (
    TenonBlockFp8Kernel,
    TenonFp8Kernel,
    TenonInt8Kernel,
    TenonKernel,
    passed_over,
)
from tenon.vllm._support import Site, as_rows, kernel_of, method_of, require
from tenon.vllm._switches import DISABLE, families

_Fp8Config, _Int8Config = find("Fp8LinearLayerConfig"), find("Int8LinearLayerConfig")
_REQUANTISING = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8")


def register() -> None:
    """Go first in vLLM's lists of kernels. Its public hook only appends."""
    lists = {
        TenonInt8Kernel: kernels._POSSIBLE_INT8_KERNELS,
        TenonFp8Kernel: kernels._POSSIBLE_FP8_KERNELS,
        TenonBlockFp8Kernel: kernels._POSSIBLE_FP8_BLOCK_KERNELS,
    }
    check_overrides(*lists)
    _packed_linear.register()
    producers = fused_act_quant._FUSED_ACT_QUANT
    for (activation, key), stock in producers.items():
        if activation is SiluAndMul:
            producers[activation, key] = functools.partial(_silu_and_quantise, stock)
    for kernel, candidates in lists.items():
        candidates.setdefault(current_platform._enum, []).insert(0, kernel)


def owns(layer: nn.Module, site: Site) -> bool:
    plain = UnquantizedLinearMethod | UnquantizedEmbeddingMethod
    return isinstance(layer, LinearBase | ParallelLMHead) and not isinstance(layer.quant_method, plain)


def take(layer: LinearBase, site: Site) -> str:
    """An 8-bit layer chose its kernel as it was built."""
    if (parts := _packed_linear.parts_of(layer)) is not None:
        return _packed_linear.take(layer, parts, site)
    method, kernel = method_of(layer), kernel_of(layer)
    ours = _kernel_for(getattr(kernel, "config", None))
    if ours is None:
        raise Declined(f"Tenon has no kernel for {type(method).__name__}")
    name = ours.check(kernel.config)
    require(isinstance(kernel, ours), f"vLLM chose {type(kernel).__name__}")
    if getattr(layer, "is_bmm", False) or layer in site.bypassed:
        _hand_back(layer)
        raise Declined("the model's own kernels read its weight, as vLLM's kernel lays it out")

    if (
        type(method).__name__ in _REQUANTISING
        and kernel.config.weight_quant_key.scale.group_shape.is_per_tensor()
    ):
        method.process_weights_after_loading = kernel.process_tensor_scales
    layer.tenon_kernel = kernel
    layer.tenon_activates = "activation" not in families(DISABLE)
    if ours is TenonInt8Kernel or not _follows_fused_all_reduce(layer, site):
        return f"quantize, scaled_linear ({name})"
    inputs = kernel.config.activation_quant_key.scale
    kernel.stock_quantiser = QuantFP8(static=inputs.static, group_shape=inputs.group_shape, use_ue8m0=False)
    return f"scaled_linear ({name}); vLLM quantises, with the norm"


def _follows_fused_all_reduce(layer: LinearBase, site: Site) -> bool:
    """vLLM keeps the norm before such a layer, and folds its own quantiser into it."""
    reads_residual = getattr(layer, "input_size", None) == site.config.model_config.get_hidden_size()
    return (
        is_on("fuse_allreduce_rms", site.config)
        and reads_residual
        and not isinstance(layer, RowParallelLinear)
    )


def _hand_back(layer: LinearBase) -> None:
    """Have vLLM choose again. A model tells what it wants of a layer only after it has built it."""
    method, config = method_of(layer), kernel_of(layer).config
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    choose = (
        kernels.init_int8_linear_kernel if isinstance(config, _Int8Config) else kernels.init_fp8_linear_kernel
    )
    token = passed_over.set(True)
    try:
        stock = choose(**settings, module_name=type(method).__name__)
    finally:
        passed_over.reset(token)
    setattr(method, "fp8_linear" if hasattr(method, "fp8_linear") else "kernel", stock)
    if hasattr(method, "use_marlin"):
        method.use_marlin = "Marlin" in type(stock).__name__
    if hasattr(layer, "_input_quant_key"):
        layer._input_quant_key = stock.input_quant_key() if hasattr(stock, "input_quant_key") else None


def _kernel_for(config: Any) -> type[TenonKernel] | None:
    if isinstance(config, _Int8Config):
        return TenonInt8Kernel
    if isinstance(config, _Fp8Config):
        in_blocks = config.activation_quant_key.scale.group_shape.is_per_group()
        return TenonBlockFp8Kernel if in_blocks else TenonFp8Kernel
    return None


def _silu_and_quantise(stock: Callable[..., Any], x: Tensor, linear: LinearBase) -> QuantizedActivation:
    """Stand in for the kernel that some models call in place of their activation layer."""
    if not getattr(linear, "tenon_activates", False):
        return stock(x, linear)
    scheme = linear.tenon_kernel.input_scheme(linear)
    codes, scales = tenon.gated_activation_quantize(as_rows(x.reshape(-1, x.shape[-1])), scheme)
    shape = (*x.shape[:-1], codes.shape[1])
    return QuantizedActivation(
        data=codes, scale=scales, orig_dtype=x.dtype, orig_shape=shape, quant_key=linear._input_quant_key
    )
