"""Linear layers whose weights and inputs are int8 or fp8, as kernels for vLLM's quantisation methods.

Those methods load the checkpoint and convert fp8 to the device's flavour, whichever format it came in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import ScaledMMLinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.fp8_utils import process_fp8_weight_block_strategy
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

import tenon
from tenon._limits import BLOCK
from tenon.vllm import _linear
from tenon.vllm._support import Declined, as_rows, require, require_family, to_device_fp8

_REQUANTISING = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8")


class _Kernel(ScaledMMLinearKernel):
    """Quantises the input and multiplies. A subclass says which layers it takes, and how they are stored."""

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        super().__init__(config, layer_param_names)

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
            require_family("quant", get_current_vllm_config())
            cls.check(config)
        except Declined as reason:
            return False, f"declines: {reason}"
        return True, None

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        """Return the weight [N, K], and how to quantise the input."""
        raise NotImplementedError

    def apply_weights(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scheme = self._get_layer_params(layer)
        rows = tenon.quantize(as_rows(x.reshape(-1, x.shape[-1])), scheme)
        out = tenon.scaled_linear(rows, weight, bias, out_dtype=x.dtype)
        return out.view(*x.shape[:-1], out.shape[1])


class TenonInt8Kernel(_Kernel):
    @classmethod
    def check(cls, config: Any) -> str:
        require(config.input_symmetric, "its inputs have a zero point")
        return "int8"

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        scales = layer.weight_scale.data if self.config.is_channelwise else _scales_by_row(layer)
        replace_parameter(layer, "weight", layer.weight.data)
        replace_parameter(layer, "weight_scale", scales.float().reshape(-1, 1))
        if self.config.is_static_input_scheme:
            replace_parameter(layer, "input_scale", layer.input_scale.data.float().max())

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        weight = tenon.Quantized(layer.weight, layer.weight_scale)
        if self.config.is_static_input_scheme:
            return weight, tenon.Scheme(torch.int8, "tensor", static_scale=layer.input_scale)
        return weight, tenon.Scheme(torch.int8)


class TenonFp8Kernel(_Kernel):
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
        self.process_weights_after_loading(layer)

    def _get_layer_params(self, layer: LinearBase) -> tuple[tenon.Quantized, tenon.Scheme]:
        weight = tenon.Quantized(layer.weight.t(), layer.weight_scale)
        if self._per_token:
            return weight, tenon.Scheme(layer.weight.dtype)
        static_scale = layer.input_scale if self._static else None
        return weight, tenon.Scheme(layer.weight.dtype, "tensor", static_scale=static_scale)


class TenonBlockFp8Kernel(_Kernel):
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


def register() -> None:
    """Go first in vLLM's lists of kernels. Its public hook only appends, and has no list for blocks."""
    for candidates, kernel in (
        (kernels._POSSIBLE_INT8_KERNELS, TenonInt8Kernel),
        (kernels._POSSIBLE_FP8_KERNELS, TenonFp8Kernel),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, TenonBlockFp8Kernel),
    ):
        candidates.setdefault(current_platform._enum, []).insert(0, kernel)


def matches(layer: nn.Module) -> bool:
    return _linear.is_product(layer) and not _linear.matches(layer)


def take(layer: LinearBase, config: VllmConfig) -> str:
    """The layer chose its kernel as it was built."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    kernel = getattr(method, "fp8_linear", None) or getattr(method, "kernel", None)
    ours = _kernel_for(getattr(kernel, "config", None))
    if kernel is None or ours is None:
        raise Declined(f"Tenon has no kernel for {type(method).__name__}")
    name = ours.check(kernel.config)
    require(isinstance(kernel, ours), f"vLLM chose {type(kernel).__name__}")
    if (
        type(method).__name__ in _REQUANTISING
        and kernel.config.weight_quant_key.scale.group_shape.is_per_tensor()
    ):
        method.process_weights_after_loading = kernel.process_tensor_scales
    return f"quantize, scaled_linear ({name})"


def _scales_by_row(layer: LinearBase) -> Tensor:
    """Spread the scale of each matrix in a layer over its rows."""
    scales: Tensor = layer.weight_scale.data.flatten()
    return scales.repeat_interleave(torch.tensor(layer.logical_widths, device=scales.device))


def _kernel_for(config: Any) -> type[_Kernel] | None:
    if isinstance(config, kernels.Int8ScaledMMLinearLayerConfig):
        return TenonInt8Kernel
    if isinstance(config, kernels.FP8ScaledMMLinearLayerConfig):
        in_blocks = config.activation_quant_key.scale.group_shape.is_per_group()
        return TenonBlockFp8Kernel if in_blocks else TenonFp8Kernel
    return None
