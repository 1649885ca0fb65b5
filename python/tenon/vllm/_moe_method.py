"""Holds an expert layer's weights under the names that vLLM's loaders fill, and runs them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

import tenon
from tenon._limits import BLOCK
from tenon.vllm import _paired_rows
from tenon.vllm._moe_formats import FP8, Format
from tenon.vllm._support import as_rows, require, to_device_fp8

_MATRICES = {"w13": 2, "w2": 1}  # Each is this many of the checkpoint's: gate and up, or down.


class TenonMoeMethod(FusedMoEMethodBase):
    """`activation` has the operator's options for it. With `paired_rows`, gate and up rows alternate.

    A subclass's constructor raises Declined for sizes that it cannot take, and its `label` names the format.
    """

    label: str

    def __init__(self, moe: FusedMoEConfig, activation: dict[str, Any], paired_rows: bool) -> None:
        super().__init__(moe)
        self.activation, self.paired_rows = activation, paired_rows

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own expert kernels read one."""

    def run(self, layer: RoutedExperts, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """vLLM runs the shared experts that it passes, and sums the ranks' results."""
        return self.run(
            *(layer, as_rows(x), topk_weights.float(), topk_ids),
            weight_first=layer.apply_router_weight_on_input,
            expert_mask=layer.tenon_expert_mask,
            **self.activation,
        )


class PlainMoeMethod(TenonMoeMethod):
    """Weights and inputs of one type, 16-bit or 8-bit. The weights stay as the checkpoint has them."""

    def __init__(
        self, moe: FusedMoEConfig, stored: Format, activation: dict[str, Any], paired_rows: bool
    ) -> None:
        super().__init__(moe, activation, paired_rows)
        inner = moe.intermediate_size_per_partition
        if stored.scheme == "block":
            require(inner % BLOCK == 0, f"its inner size on a rank, {inner}, is not a multiple of {BLOCK}")
        require(not paired_rows or stored.scheme == "none", f"its {stored} gate and up rows alternate")
        self.stored, self.label = stored, str(stored)
        self.shared_expert: Callable[[], dict[str, Any]] = dict  # Gives `tenon.moe` its options for one.

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, shape: tuple[int, ...], dtype: torch.dtype, **more: Any) -> None:
            add_parameter(layer, name, (num_experts, *shape), dtype, attributes | more)

        stored, inner = self.stored, intermediate_size_per_partition
        for matrix, n, k in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            add(f"{matrix}_weight", (n, k), stored.dtype or params_dtype)
            name = f"{matrix}_{stored.scale_name}"
            if stored.scales is not None:
                shapes = {
                    "tensor": (2,) if matrix == "w13" else (),
                    "channel": (n, 1),
                    "block": (-(-n // BLOCK), -(-k // BLOCK)),
                }
                add(name, shapes[stored.scales], torch.float32, quant_method=stored.scales)
            if stored.static_inputs:
                loader = loading_by_part(attributes["weight_loader"])
                add(f"{matrix}_input_scale", (_MATRICES[matrix],), torch.float32, weight_loader=loader)
            if self.moe.has_bias:
                add(f"{matrix}_bias", (n,), params_dtype)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.paired_rows:
            _paired_rows.put_gates_first(layer)
        if self.stored.scheme != "none":
            for matrix, parts in _MATRICES.items():
                self._process_scales(layer, matrix, parts)

    def _process_scales(self, layer: RoutedExperts, matrix: str, parts: int) -> None:
        weight_name, scale_name, _ = self._names(matrix)
        weight, scales = getattr(layer, weight_name), getattr(layer, scale_name)
        input_scale = getattr(layer, f"{matrix}_input_scale", None)
        if self.stored.scales == "tensor":
            scales = scales.view(-1, parts, 1).repeat_interleave(weight.shape[1] // parts, 1)
        if self.stored.dtype == FP8:
            weight, scales, input_scale = to_device_fp8(weight, scales, input_scale)
        replace_parameter(layer, weight_name, weight)
        replace_parameter(layer, scale_name, scales)
        if input_scale is not None:  # All experts share one quantised input.
            replace_parameter(layer, f"{matrix}_input_scale", input_scale.max())

    def _names(self, matrix: str) -> tuple[str, str, str]:
        return f"{matrix}_weight", f"{matrix}_{self.stored.scale_name}", f"{matrix}_bias"

    def _experts(self, layer: RoutedExperts, matrix: str) -> tenon.Experts:
        weight, scales, bias = self._names(matrix)
        return tenon.Experts(getattr(layer, weight), getattr(layer, scales, None), getattr(layer, bias, None))

    def run(self, layer: RoutedExperts, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        return tenon.moe(
            x,
            weights,
            ids,
            self._experts(layer, "w13"),
            self._experts(layer, "w2"),
            scheme=self.stored.scheme,
            x_scale=getattr(layer, "w13_input_scale", None),
            h_scale=getattr(layer, "w2_input_scale", None),
            **self.shared_expert(),
            **options,
        )


def add_parameter(
    layer: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, attributes: dict[str, Any]
) -> None:
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, attributes)
    layer.register_parameter(name, parameter)


def loading_by_part(load: Callable[..., Any]) -> Callable[..., Any]:
    """Give gate and up a place each: a reload ends early if it counts an element twice."""

    @functools.wraps(load)
    def load_part(
        param: nn.Parameter, loaded_weight: Tensor, weight_name: str, shard_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        part = nn.Parameter(param.data[:, int(shard_id == "w3")], requires_grad=False)
        return load(part, loaded_weight, weight_name, shard_id, *args, **kwargs)

    return load_part
