"""Linear layers whose weights and inputs are int8 or fp8, as kernels for vLLM's quantisation methods.

Those methods load the checkpoint and convert fp8 to the device's flavour, whichever format it came in.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.fp8_utils import process_fp8_weight_block_strategy
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
    kInt8DynamicTokenSym,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

import tenon
from tenon._limits import BLOCK
from tenon.vllm._passes import require_off
from tenon.vllm._releases import Declined, declining_drift, find
from tenon.vllm._support import HALF_TYPES, as_rows, require, require_family, to_device_fp8

LinearKernel: Any = find("LinearKernel")

passed_over: ContextVar[bool] = ContextVar("passed_over", default=False)
"""While it is set, vLLM chooses among its own kernels."""

_QUANTISED_INPUTS = (kFp8StaticTensorSym, kFp8DynamicTokenSym, kFp8Dynamic128Sym, kInt8DynamicTokenSym)


class TenonKernel(LinearKernel):
    """Quantises the input and multiplies. A subclass says which layers it takes, and how they are stored.

    With a `stock_quantiser`, vLLM's own operator quantises, for one of its passes to find.
    """

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        self.config, self.layer_param_names = config, layer_param_names
        self.stock_quantiser: Any = None

    @classmethod
    def check(cls, config: Any) -> str:
        """Return the name of the layer's format, or raise Declined."""
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        try:
            with declining_drift():
                require(not passed_over.get(), "the model needs vLLM's own kernel")
                require_family("quant", get_current_vllm_config())
                require_off(get_current_vllm_config(), "fuse_attn_quant")
                cls.check(config)
        except Declined as reason:
            return False, f"declines: {reason}"
        return True, None

    def _input_key(self) -> QuantKey | None:
        return self.config.activation_quant_key

    def input_quant_key(self) -> QuantKey | None:
        """Let a model quantise the input in the kernel that makes it. vLLM has such kernels only for GPUs."""
        key = self._input_key()
        return key if key in _QUANTISED_INPUTS and current_platform.is_cuda_alike() else None

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        """Return the weight [N, K], and how to quantise the input."""
        raise NotImplementedError

    def weight(self, layer: LinearBase) -> tenon.Quantized:
        return self._get_layer_params(layer)[0]

    def input_scheme(self, layer: LinearBase) -> tenon.Scheme:
        return self._get_layer_params(layer)[1]

    def apply_weights(
        self, layer: LinearBase, x: Tensor | QuantizedActivation, bias: Tensor | None = None
    ) -> Tensor:
        weight, scheme = self._get_layer_params(layer)
        # In a compiled graph the pass decides whether the quantiser joins this step or the one before.
        may_join = (
            scheme.group == BLOCK and self.stock_quantiser is None and not torch.compiler.is_compiling()
        )
        if isinstance(x, Tensor) and may_join and x.dtype in HALF_TYPES:
            out = tenon.quantizing_linear(as_rows(x.reshape(-1, x.shape[-1])), weight, bias)
            return out.view(*x.shape[:-1], out.shape[1])
        if isinstance(x, Tensor):
            shape, dtype, rows = x.shape, x.dtype, self._quantise(x.reshape(-1, x.shape[-1]), scheme)
        else:
            shape, dtype, rows = x.orig_shape, x.orig_dtype, _quantised_rows(x, scheme)
        out = tenon.scaled_linear(rows, weight, bias, out_dtype=dtype)
        return out.view(*shape[:-1], out.shape[1])

    def _quantise(self, rows: Tensor, scheme: tenon.Scheme) -> tenon.Quantized:
        if self.stock_quantiser is None:
            return tenon.quantize(as_rows(rows), scheme)
        return tenon.Quantized(*self.stock_quantiser(rows, scheme.static_scale))


def _quantised_rows(x: QuantizedActivation, scheme: tenon.Scheme) -> tenon.Quantized:
    codes = x.data.reshape(-1, x.data.shape[-1])
    if scheme.group == "tensor":
        return tenon.Quantized(codes, x.scale)
    groups = 1 if scheme.group == "token" else x.scale.shape[-1]
    return tenon.Quantized(codes, x.scale.reshape(-1, groups))


class TenonInt8Kernel(TenonKernel):
    @classmethod
    def check(cls, config: Any) -> str:
        require(config.input_symmetric, "its inputs have a zero point")
        return "int8"

    def _input_key(self) -> QuantKey | None:
        return None if self.config.is_static_input_scheme else kInt8DynamicTokenSym

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scales = layer.weight_scale.data if self.config.is_channelwise else _scales_by_row(layer)
        replace_parameter(layer, "weight", layer.weight.data)  # The compiler cannot trace vLLM's subclass.
        replace_parameter(layer, "weight_scale", scales.float().reshape(-1, 1))
        if self.config.is_static_input_scheme:
            replace_parameter(layer, "input_scale", layer.input_scale.data.float().max())

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        weight = tenon.Quantized(layer.weight, layer.weight_scale)
        if self.config.is_static_input_scheme:
            return weight, tenon.Scheme(torch.int8, "tensor", static_scale=layer.input_scale)
        return weight, tenon.Scheme(torch.int8)


class TenonFp8Kernel(TenonKernel):
    """vLLM hands over the weight as a [K, N] view, and other code of its own expects to find it so."""

    @classmethod
    def check(cls, config: Any) -> str:
        inputs, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        require(min(weights.group_shape) < 0, "its weights have scales for blocks, and its inputs do not")
        require(inputs.group_shape.is_per_tensor() or not inputs.static, "it has several static input scales")
        require(get_current_vllm_config().model_config.quantization != "fbgemm_fp8", "it caps its scales")
        return "fp8"

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scales = layer.weight_scale.data.float()
        replace_parameter(layer, "weight_scale", scales if scales.numel() == 1 else scales.reshape(-1, 1))
        inputs = self.config.activation_quant_key.scale
        self._static, self._per_token = inputs.static, inputs.group_shape.is_per_token()

    def process_tensor_scales(self, layer: LinearBase) -> None:
        """Keep the scale of each matrix, where vLLM would round a layer's matrices again to share one."""
        input_scale = layer.input_scale.data.max() if self.config.activation_quant_key.scale.static else None
        scales = _scales_by_row(layer) if len(layer.logical_widths) > 1 else layer.weight_scale.data
        scales = torch.where(scales < 0, scales.max(), scales)  # A merged checkpoint fills only the first.
        codes, scales, input_scale = to_device_fp8(layer.weight.data, scales, input_scale)
        for name, tensor in (("weight", codes.t()), ("weight_scale", scales), ("input_scale", input_scale)):
            replace_parameter(layer, name, tensor)
        layer.processed_weight_dims = (0, 1)  # As vLLM's methods say that the weight is transposed.
        self.process_weights_after_loading(layer)

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        weight = tenon.Quantized(layer.weight.t(), layer.weight_scale)
        if self._per_token:
            return weight, tenon.Scheme(layer.weight.dtype)
        static_scale = layer.input_scale if self._static else None
        return weight, tenon.Scheme(layer.weight.dtype, "tensor", static_scale=static_scale)


class TenonBlockFp8Kernel(TenonKernel):
    @classmethod
    def check(cls, config: Any) -> str:
        inputs, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        require(
            tuple(weights.group_shape) == (BLOCK, BLOCK) and tuple(inputs.group_shape) == (1, BLOCK),
            f"its blocks are not {BLOCK} by {BLOCK}",
        )
        require(not inputs.static, "its input scales are static")
        return "block fp8"

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self._scales = (
            "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
        )
        codes, scales = process_fp8_weight_block_strategy(layer.weight, getattr(layer, self._scales))
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        replace_parameter(layer, "weight", codes.data)
        replace_parameter(layer, self._scales, scales.data.float())

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        weight = tenon.Quantized(layer.weight, getattr(layer, self._scales))
        return weight, tenon.Scheme(layer.weight.dtype, BLOCK)


def _scales_by_row(layer: LinearBase) -> Tensor:
    """Spread the scale of each matrix in a layer over its rows."""
    scales: Tensor = layer.weight_scale.data.flatten()
    return scales.repeat_interleave(torch.tensor(layer.logical_widths, device=scales.device))
