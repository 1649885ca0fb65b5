"""The built-in models, and the ratios that Tenon aims for with them on Hopper."""

from typing import Any, NamedTuple

from tenon._testing.models import DEEPSEEK_V3, QWEN3_8B, QWEN3_30B

CELLS = "decode 1", "decode 8", "decode 32", "decode 128", "prefill", "mixed"
GENERAL_FLOOR = 0.98  # Of any other model, cache or size.


class BuiltIn(NamedTuple):
    """`floors` and `goals` are in the order of `CELLS`."""

    description: str
    config: dict[str, Any]
    cache_gib: int
    floors: tuple[float, ...]
    goals: tuple[float, ...]


_COMMON = {
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 128,
            },
        }
    },
    "ignore": ["lm_head"],
}
_QWEN3 = {
    **_COMMON,
    **QWEN3_8B._replace(layers=24).config(),
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
}
_QWEN3_MOE = {
    **_COMMON,
    **QWEN3_30B._replace(layers=24).config(),
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "norm_topk_prob": True,
    "quantization_config": _BLOCK_FP8,
}
_DEEPSEEK = {
    **_COMMON,
    **DEEPSEEK_V3.rank(8)._replace(layers=16).config(),
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "moe_layer_freq": 1,
    "quantization_config": _BLOCK_FP8,
}

BUILT_IN = {
    "qwen3-8b": BuiltIn(
        "Qwen3-8B, bf16, 24 of 36 layers",
        _QWEN3,
        cache_gib=14,
        floors=(1.18, 1.15, 1.10, 1.05, 1.03, 1.05),
        goals=(1.33, 1.33, 1.28, 1.25, 1.12, 1.25),
    ),
    "qwen3-30b-fp8": BuiltIn(
        "Qwen3-30B-A3B, block fp8, 24 of 48 layers",
        _QWEN3_MOE,
        cache_gib=7,
        floors=(1.55, 1.25, 1.12, 1.05, 1.25, 1.12),
        goals=(2.5, 1.5, 1.3, 1.3, 1.5, 1.4),
    ),
    "deepseek-tp8": BuiltIn(
        "DeepSeek-V3, block fp8, a TP8 rank, 16 of 61 layers",
        _DEEPSEEK,
        cache_gib=3,
        floors=(1.8, 1.35, 1.2, 1.07, 1.25, 1.12),
        goals=(3.0, 1.6, 1.35, 1.25, 1.5, 1.4),
    ),
    "qwen3-8b-int4": BuiltIn(
        "Qwen3-8B, int4 in groups of 128, 24 of 36 layers",
        _QWEN3 | {"quantization_config": _INT4},
        cache_gib=14,
        floors=(GENERAL_FLOOR,) * len(CELLS),
        goals=(1.33, 1.33, 1.28, 1.25, 1.12, 1.25),
    ),
}
