"""Reads from a checkpoint's quantisation settings how an expert layer is stored."""

from typing import Any, Literal, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from tenon._limits import BLOCK
from tenon.ops.moe import MoeScheme
from tenon.vllm._releases import Declined
from tenon.vllm._support import require

FP8 = torch.float8_e4m3fn  # Checkpoints have this flavour, whichever the device has.


class Format(NamedTuple):
    """`scales` is what one scale of a weight covers, in vLLM's terms. The names are the checkpoint's."""

    scheme: MoeScheme
    dtype: torch.dtype | None = None
    scales: Literal["tensor", "channel", "block", "group"] | None = None
    static_inputs: bool = False
    weight_name: str = "weight"
    scale_name: str = "weight_scale"

    def __str__(self) -> str:
        kind = "int8" if self.dtype == torch.int8 else "fp8"
        return {"none": "16-bit", "block": "block fp8", "mxfp4": "MXFP4"}.get(self.scheme, kind)


UNQUANTISED = Format("none")
MXFP4 = Format("mxfp4", torch.uint8, "group")


def format_of(layer: RoutedExperts, config: Any) -> Format:
    """Classes are told by their exact names: a model's subclass may store its experts in another way."""
    if config is None:
        return UNQUANTISED
    require(config.online_quantization_config is None, "its experts are quantised as they load")
    match type(config).__name__:
        case "Fp8Config":
            return _fp8_format(layer, config)
        case "CompressedTensorsConfig":
            return _compressed_format(layer, config)
        case "Mxfp4Config" | "GptOssMxfp4Config":
            return MXFP4
        case name:
            raise Declined(f"Tenon does not read the experts of {name}")


def _fp8_format(layer: RoutedExperts, config: Any) -> Format:
    mapping, mode = config.packed_modules_mapping, config.ignored_layers_match_mode
    if is_layer_skipped(layer.layer_name, config.ignored_layers, mapping, match_mode=mode):
        return UNQUANTISED
    if config.store_dtype == "mxfp4":
        return MXFP4
    if config.weight_block_size is not None:
        return _block_format(config.weight_block_size)._replace(scale_name="weight_scale_inv")
    return Format("tensor", FP8, "tensor", static_inputs=config.activation_scheme == "static")


def _compressed_format(layer: RoutedExperts, config: Any) -> Format:
    config._add_fused_moe_to_target_scheme_map()
    parts = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    gate, up, down = (config.get_scheme_dict(layer, f"{layer.layer_name}.0.{part}") for part in parts)
    require(gate == up == down, "its matrices are quantised in different ways")
    if gate is None:
        return UNQUANTISED
    weights, inputs = gate["weights"], gate.get("input_activations")
    if config._is_mxfp4(weights):
        return MXFP4._replace(weight_name="weight_packed")
    require(
        inputs is not None
        and all(
            side.num_bits == 8 and side.symmetric and side.type == weights.type for side in (weights, inputs)
        ),
        "its weights and inputs are not both symmetric int8 or fp8",
    )
    dtype = torch.int8 if weights.type == "int" else FP8
    if weights.strategy == "block" and dtype == FP8:
        return _block_format(weights.block_structure)
    require(
        weights.strategy in ("tensor", "channel"), f"its weights have a scale for each {weights.strategy}"
    )
    require(inputs.strategy in ("tensor", "token"), f"its inputs have a scale for each {inputs.strategy}")
    return Format(
        "token" if inputs.strategy == "token" else "tensor",
        dtype,
        "channel" if weights.strategy == "channel" else "tensor",
        static_inputs=not inputs.dynamic,
    )


def _block_format(shape: list[int]) -> Format:
    require(list(shape) == [BLOCK, BLOCK], f"its blocks are not {BLOCK} by {BLOCK}")
    return Format("block", FP8, "block")
