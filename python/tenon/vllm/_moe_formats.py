"""Reads from a checkpoint's quantisation settings how an expert layer is stored."""

from typing import Any, Literal, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.utils.gptq_utils import flatten_list, get_dynamic_override
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from tenon._checkpoint.formats import NVFP4, fp8_weights
from tenon._limits import BLOCK
from tenon.ops.moe import MoeScheme
from tenon.vllm import _packed
from tenon.vllm._packed import Parts
from tenon.vllm._releases import Declined
from tenon.vllm._support import require

FP8 = torch.float8_e4m3fn  # Checkpoints have this flavour, whichever the device has.


class Format(NamedTuple):
    """`scales` is what one scale of a weight covers, in vLLM's terms. The name is the checkpoint's."""

    scheme: MoeScheme
    dtype: torch.dtype | None = None
    scales: Literal["tensor", "channel", "block"] | None = None
    static_inputs: bool = False
    scale_name: str = "weight_scale"

    def __str__(self) -> str:
        kind = "int8" if self.dtype == torch.int8 else "fp8"
        return {"none": "16-bit", "block": "block fp8"}.get(self.scheme, kind)


UNQUANTISED = Format("none")


def format_of(layer: RoutedExperts, config: Any) -> Format | Parts:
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
            return _packed.PLAIN_MXFP4
        case "AutoAWQConfig":
            is_skipped = is_layer_skipped(
                layer.layer_name, config.modules_to_not_convert, match_mode="substring"
            )
            return UNQUANTISED if is_skipped else _packed.awq(config.weight_bits, config.group_size)
        case "AutoGPTQConfig":
            return _gptq_format(layer, config)
        case "ModelOptNvFp4Config":
            return _nvfp4_format(layer, config)
        case name:
            raise Declined(f"Tenon does not read the experts of {name}")


def _gptq_format(layer: RoutedExperts, config: Any) -> Format | Parts:
    changes = get_dynamic_override(config, layer.layer_name, None, {})
    if changes is False:
        return UNQUANTISED
    listed = [name.partition(".experts") for name in flatten_list(config.modules_in_block_to_quantize)]
    layers = tuple(f".{owner}{experts}" for owner, experts, _ in listed if experts)
    require(not layers or f".{layer.layer_name}".endswith(layers), "it is not among GPTQ's quantised experts")
    require(changes.get("sym", config.is_sym), "vLLM does not take GPTQ with zero points")
    return _packed.gptq(changes.get("bits", config.weight_bits), changes.get("group_size", config.group_size))


def _nvfp4_format(layer: RoutedExperts, config: Any) -> Format | Parts:
    if config.is_layer_excluded(layer.layer_name):
        return UNQUANTISED
    require(config.group_size == NVFP4.group, f"Tenon has no kernel for fp4 in groups of {config.group_size}")
    require(not getattr(config, "weight_scale_encoding", None), "its scales are compressed")
    require(not layer.apply_router_weight_on_input, "Llama-4's stacked scales load only into vLLM's method")
    return _packed.MODELOPT_NVFP4


def _fp8_format(layer: RoutedExperts, config: Any) -> Format | Parts:
    mapping, mode = config.packed_modules_mapping, config.ignored_layers_match_mode
    if is_layer_skipped(layer.layer_name, config.ignored_layers, mapping, match_mode=mode):
        return UNQUANTISED
    if config.store_dtype == "mxfp4":
        return _packed.PLAIN_MXFP4
    if config.weight_block_size is not None:
        return _block_format(config.weight_block_size)._replace(scale_name="weight_scale_inv")
    return Format("tensor", FP8, "tensor", static_inputs=config.activation_scheme == "static")


def _compressed_format(layer: RoutedExperts, config: Any) -> Format | Parts:
    config._add_fused_moe_to_target_scheme_map()
    parts = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    gate, up, down = (config.get_scheme_dict(layer, f"{layer.layer_name}.0.{part}") for part in parts)
    require(gate == up == down, "its matrices are quantised in different ways")
    if gate is None:
        return UNQUANTISED
    weights, inputs = gate["weights"], gate.get("input_activations")
    if config._is_mxfp4(weights):
        return _packed.COMPRESSED_MXFP4
    if config._is_nvfp4_format(weights):
        return _packed.COMPRESSED_NVFP4
    if inputs is None:
        return _weight_only(weights, gate["format"])
    require(
        all(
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


def _weight_only(weights: Any, packing: str) -> Parts:
    if weights.type == "float" and weights.num_bits == 8 and weights.symmetric:
        return Parts(fp8_weights(weights.strategy, weights.block_structure))
    in_words = (
        weights.type == "int" and packing == "pack-quantized" and weights.strategy in ("group", "channel")
    )
    require(in_words, f"its weights are stored as {packing}, with a scale for each {weights.strategy}")
    return _packed.compressed_integers(weights.num_bits, weights.group_size, weights.symmetric)


def _block_format(shape: list[int]) -> Format:
    require(list(shape) == [BLOCK, BLOCK], f"its blocks are not {BLOCK} by {BLOCK}")
    return Format("block", FP8, "block")
