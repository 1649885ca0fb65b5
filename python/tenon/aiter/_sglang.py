"""The attributes of `aiter` that SGLang imports beside served ones, and does not call under `tenon aiter`.

They exist only in SGLang's processes, since vLLM takes a name that it can import for a feature.
"""

import sys

from tenon.aiter._arguments import placeholder

_FP8_PREFILL = "planned MLA prefill; set SGLANG_AITER_FP8_PREFILL_ATTN=0"
_LACKING = {
    "gemm_a4w4": "dense product on shuffled MXFP4; set SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM=0",
    "get_ps_metadata_info_v1": _FP8_PREFILL,
    "get_ps_metadata_v1": _FP8_PREFILL,
    "greedy_sample": "sampler; set SGLANG_DISABLE_AITER_GREEDY_SAMPLE=1",
    "mla_prefill_ps_asm_fwd": _FP8_PREFILL,
    "mla_reduce_v1": _FP8_PREFILL,
    "moe_sum": "separate stages of the expert layer; use SGLang's aiter MoE runner",
}


def placeholder_for_sglang(name: str) -> object:
    if name not in _LACKING or "sglang" not in sys.modules:
        raise AttributeError(f"module 'aiter' has no attribute {name!r}")
    return placeholder(name, _LACKING[name])
