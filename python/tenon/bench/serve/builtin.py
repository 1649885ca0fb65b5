"""The built-in models, and the ratios that Tenon aims for with them on Hopper."""

from typing import Any, NamedTuple

from tenon._testing.models import DEEPSEEK_V3, DEEPSEEK_V3_2, KIMI_K3, QWEN3_5_397B, QWEN3_8B, QWEN3_30B, ROPE

CELLS = "decode 1", "decode 8", "decode 32", "decode 128", "prefill", "mixed"
GENERAL_FLOOR = 0.98  # Of any other model, cache or size.
_FRONTIER_FLOORS = 1.2, 1.2, 1.0, 1.0, 1.0, 1.0


class BuiltIn(NamedTuple):
    """`floors` and `goals` are in the order of `CELLS`. Without `cache_gib`, the workload sizes the cache."""

    description: str
    config: dict[str, Any]
    floors: tuple[float, ...]
    goals: tuple[float | None, ...] = (None,) * len(CELLS)
    cache_gib: int | None = None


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
_DEEPSEEK_SPARSE = {
    **_DEEPSEEK,
    **DEEPSEEK_V3_2.rank(8)._replace(layers=16).config(),
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
}
# These two are the text models alone, which need no vision tower and no processor's files.
_QWEN3_5 = {
    **_COMMON,
    **QWEN3_5_397B.rank(8)._replace(layers=16).config(),
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_KIMI_SIZES = KIMI_K3.rank(8)._replace(layers=16).config()
_KIMI = {
    **_COMMON,
    **_KIMI_SIZES,
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "rms_norm_eps": 1e-5,
    "linear_attn_config": {
        **_KIMI_SIZES["linear_attn_config"],
        "use_full_rank_gate": True,
        "gate_lower_bound": -5.0,
    },
    "mla_use_nope": True,
    "head_dim": ROPE,  # No layer reads it, but transformers refuses the default of 7168 // 12, which is odd.
    "mla_use_output_gate": True,
    "attn_res_block_size": 2,  # So the bank of residuals grows to 8 rows, as with 93 layers in blocks of 12.
    "first_k_dense_replace": 1,
    "latent_moe_use_norm": True,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    # vLLM turns the checkpoint's compressed-tensors settings into these, but only under the vision wrapper.
    "quantization_config": {"quant_method": "mxfp4"},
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
    "kimi-k3-tp8": BuiltIn("Kimi-K3, MXFP4 experts, a TP8 rank, 16 of 93 layers", _KIMI, _FRONTIER_FLOORS),
    "qwen3.5-tp8": BuiltIn("Qwen3.5-397B, bf16, a TP8 rank, 16 of 60 layers", _QWEN3_5, _FRONTIER_FLOORS),
    "deepseek-v3.2-tp8": BuiltIn(
        "DeepSeek-V3.2, block fp8, a TP8 rank, 16 of 61 layers", _DEEPSEEK_SPARSE, _FRONTIER_FLOORS
    ),
}
