"""Experts with 4- or 8-bit weights and 16-bit inputs: loaded as the checkpoint has them, and then packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import replace_parameter

import tenon
from tenon._checkpoint.formats import MXFP4, NVFP4, Format
from tenon._checkpoint.packing import Stored, pack, shapes_of
from tenon.ops.packed import stack_experts
from tenon.vllm._moe_formats import FP8
from tenon.vllm._moe_method import TenonMoeMethod, add_parameter, loading_by_part
from tenon.vllm._packed import Parts, Slots, require_format
from tenon.vllm._support import require


class PackedMoeMethod(TenonMoeMethod):
    def __init__(
        self, moe: FusedMoEConfig, parts: Parts, activation: dict[str, Any], paired_rows: bool
    ) -> None:
        super().__init__(moe, activation, paired_rows)
        format, hidden, inner = parts.format, moe.hidden_dim, moe.intermediate_size_per_partition
        require_format("moe", format)
        require(not paired_rows or format == MXFP4, f"its {format} gate and up rows alternate")
        is_split = moe.moe_parallel_config.tp_size > 1
        down = format.in_shares_of(inner) if is_split else format
        # A word holds up to 8 rows or columns. Only the last group of a whole row may be short.
        step = max(8, down.group if is_split or not format.is_integer else 0)
        require(inner % step == 0, f"its inner size on a rank, {inner}, is not a multiple of {step}")
        require(
            format.bits == 8 or format.is_integer or hidden % step == 0,
            f"its width is not a multiple of {step}",
        )
        self.label, self.weight_dtype = str(format), format.codes
        self._w13 = Slots(parts, [inner, inner], hidden, "w13_")
        self._w2 = Slots(parts._replace(format=down), [hidden], inner, "w2_")

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        for slots in (self._w13, self._w2):
            self._create(layer, slots, num_experts, params_dtype, attributes)

    def _create(
        self, layer: RoutedExperts, slots: Slots, experts: int, dtype: torch.dtype, attributes: dict[str, Any]
    ) -> None:
        def add(name: str, shape: tuple[int, ...], dtype: torch.dtype, **more: Any) -> None:
            add_parameter(layer, slots.prefix + name, (experts, *shape), dtype, attributes | more)

        parts, format, load = slots.parts, slots.parts.format, attributes["weight_loader"]
        shapes, matrices = shapes_of(format, sum(slots.widths), slots.k), len(slots.widths)
        by_matrix, (code_type, scale_type) = (2,) if matrices == 2 else (), _types(format, dtype)
        by_group: dict[str, Any] = {"quant_method": format.weights, "is_transposed": bool(format.packing)}
        if format == MXFP4:
            by_group["weight_loader"] = Mxfp4MoEMethod.get_scale_weight_loader(load)
        elif format != self._w13.parts.format:
            groups = self.moe.moe_parallel_config.tp_size * slots.k // format.group
            times = self._w13.parts.format.group // format.group
            by_group["weight_loader"] = _repeating(load, times, groups, -2 if format.packing else -1)
        add(parts.codes, shapes.codes, code_type, is_transposed=bool(format.packing))
        add(parts.scales, by_matrix if format.weights == "tensor" else shapes.scales, scale_type, **by_group)
        if parts.zeros:
            add(parts.zeros, shapes.zeros, torch.int32, **by_group)
        for name in filter(None, (parts.global_scale, *parts.unused)):
            if name in ("input_scale", "weight_shape"):  # vLLM loads these whole, for gate and again for up.
                shape = (matrices, 2) if name == "weight_shape" else (matrices,)
                add(name, shape, torch.float32, weight_loader=loading_by_part(load))
            else:
                add(name, by_matrix, torch.float32, quant_method="tensor")
        if self.moe.has_bias or format.packing == "gptq":  # AutoGPTQ stores one for every matrix.
            add("bias", (sum(slots.widths),), dtype)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._is_biased = self.moe.has_bias or bool(layer._loaded_expert_biases)
        _pack(layer, self._w13, self.paired_rows)
        _pack(layer, self._w2, paired_rows=False)
        if self.paired_rows and self.moe.has_bias:
            replace_parameter(layer, "w13_bias", layer.w13_bias.data.unflatten(1, (-1, 2)).mT.flatten(1))

    def run(self, layer: RoutedExperts, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        return tenon.packed_moe(
            *(x, weights, ids, self._w13.packed(layer), self._w2.packed(layer)),
            w1_bias=layer.w13_bias if self._is_biased else None,
            w2_bias=layer.w2_bias if self._is_biased else None,
            **options,
        )


def _types(format: Format, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Return the types in which codes and scales are loaded."""
    if format.is_integer:
        return torch.int32, dtype
    return {MXFP4: (torch.uint8, torch.uint8), NVFP4: (torch.uint8, FP8)}.get(format, (FP8, torch.float32))


def _pack(layer: RoutedExperts, slots: Slots, paired_rows: bool) -> None:
    stored = slots.stored(layer)

    def gates_first(matrix: Stored) -> list[Stored]:
        return [matrix.select(slice(first, None, 2)) for first in (0, 1)] if paired_rows else [matrix]

    slots.hold(
        layer,
        stack_experts(len(stored.codes), lambda e: pack(gates_first(stored.select(e)), layer.params_dtype)),
    )


def _repeating(load: Callable[..., Any], times: int, groups: int, axis: int) -> Callable[..., Any]:
    """Split each group that ranks would share into smaller ones, with the same scale or zero point."""

    @functools.wraps(load)
    def load_repeated(param: nn.Parameter, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return load(
            param, loaded_weight.repeat_interleave(times, axis).narrow(axis, 0, groups), *args, **kwargs
        )

    return load_repeated
