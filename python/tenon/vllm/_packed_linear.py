"""Linear layers with 4- or 8-bit weights and 16-bit inputs.

vLLM's own method makes a layer's parameters as the checkpoint has them. Tenon's then takes its place, before
they are loaded, so a layer that Tenon declines is just as vLLM built it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_mxfp4,
    compressed_tensors_w4a4_nvfp4,
    compressed_tensors_w8a16_fp8,
    compressed_tensors_wNa16,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

import tenon
from tenon._checkpoint.formats import fp8_weights
from tenon._checkpoint.packing import pack, shapes_of
from tenon.vllm import _packed
from tenon.vllm._packed import Parts, Slots
from tenon.vllm._releases import Declined, check_overrides
from tenon.vllm._support import Site, as_rows, require, require_family, require_half


class TenonPackedMethod(LinearMethodBase):
    def __init__(self, stock: Any, slots: Slots, dtype: torch.dtype) -> None:
        self._stock, self._slots, self._dtype = stock, slots, dtype

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self._stock.create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._slots.hold(layer, pack([self._slots.stored(layer)], self._dtype))

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return tenon.packed_linear(as_rows(x), self._slots.packed(layer), bias)


class _NoKernel:
    """Stands for a kernel, or its class, that vLLM lacks on this device, until Tenon takes the layer."""

    def __init__(self, error: ValueError) -> None:
        self.__name__, self._error = "no kernel", error

    def __call__(self, *args: Any, **kwargs: Any) -> "_NoKernel":
        return self

    def input_quant_key(self) -> None:
        """It takes 16-bit inputs."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        raise self._error


def register() -> None:
    """Let vLLM build the layers for which it has no kernel here, such as those in fp4 on a CPU."""
    check_overrides(TenonPackedMethod)
    for module in (auto_awq, auto_gptq, compressed_tensors_wNa16):
        module.choose_mp_linear_kernel = _or_no_kernel(module.choose_mp_linear_kernel)
    for module in (modelopt, compressed_tensors_w4a4_nvfp4):
        module.init_nvfp4_linear_kernel = _or_no_kernel(module.init_nvfp4_linear_kernel)
    mxfp4, fp8 = compressed_tensors_w4a4_mxfp4, compressed_tensors_w8a16_fp8
    mxfp4.init_mxfp4_linear_kernel = _or_no_kernel(mxfp4.init_mxfp4_linear_kernel)
    fp8.init_wfp8_a16_linear_kernel = _or_no_kernel(fp8.init_wfp8_a16_linear_kernel)


def _or_no_kernel(choose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(choose)
    def choose_or_defer(*args: Any, **kwargs: Any) -> Any:
        try:
            return choose(*args, **kwargs)
        except ValueError as error:
            try:
                require_family("quant", get_current_vllm_config())
            except Declined:
                raise error from None
            return _NoKernel(error)

    return choose_or_defer


def parts_of(layer: LinearBase) -> Parts | None:
    """Classes are told by their exact names: a subclass may store the weight in another way, or rotate x."""
    method = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    match type(method).__name__:
        case "AutoAWQMarlinLinearMethod" | "AutoAWQLinearMethod":
            return _packed.awq(method.quant_config.weight_bits, method.quant_config.group_size)
        case "AutoGPTQLinearMethod":
            return _packed.gptq(method.quant_config.weight_bits, method.quant_config.group_size)
        case "CompressedTensorsWNA16":
            return _packed.compressed_integers(method.num_bits, method.group_size, method.symmetric)
        case "CompressedTensorsW8A16Fp8":
            return Parts(fp8_weights(method.strategy, method.weight_block_size))
        case "CompressedTensorsW4A4Mxfp4":
            return _packed.COMPRESSED_MXFP4
        case "CompressedTensorsW4A4Fp4":
            return _packed.COMPRESSED_NVFP4
        case "ModelOptLinearMethod" if method.spec.weight == kNvfp4Static:
            return _packed.MODELOPT_NVFP4
    return None


def take(layer: LinearBase, parts: Parts, site: Site) -> str:
    format, kernels = parts.format, site.config.kernel_config
    asked = kernels.linear_backend_per_quant or kernels.linear_backend
    require(asked == "auto", f"{asked} was asked for")
    _packed.require_format("quant", format)
    require_half(layer.params_dtype, "the layer")
    is_read = any(getattr(layer, flag, False) for flag in ("is_bmm", "_retain_weight_for_gather"))
    require(
        not is_read and layer not in site.bypassed,
        "the model's own kernels read its weight, as vLLM's kernel lays it out",
    )
    slots = Slots(parts, *_sizes(layer))
    n, shapes = sum(slots.widths), shapes_of(format, sum(slots.widths), slots.k)
    scales = getattr(layer, parts.scales).shape
    require(
        getattr(layer, parts.codes).shape == shapes.codes
        and (scales == shapes.scales or format.weights == "tensor"),
        f"its {n} x {slots.k} weight on a rank is not in whole groups",
    )
    layer.quant_method = TenonPackedMethod(layer.quant_method, slots, layer.params_dtype)
    if hasattr(layer, "_input_quant_key"):
        layer._input_quant_key = None
    return f"packed_linear ({format})"


def _sizes(layer: Any) -> tuple[list[int], int]:
    """Return the rows of each of the layer's matrices on this rank, and their columns."""
    if not isinstance(layer, LinearBase):
        return [layer.num_embeddings_per_partition], layer.embedding_dim
    return list(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
