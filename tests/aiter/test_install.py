"""The package as `aiter`. Installing cannot be undone, so each case has a process of its own."""

import inspect
import subprocess
import sys
import textwrap

import pytest
import torch

import tenon
from tenon import aiter
from tenon.aiter.ops.flydsl.moe_common import GateMode

BATCHED_FP8 = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
PATHS = {
    "aiter.fused_moe": "fused_moe fused_topk moe_sorting",
    "aiter.fused_moe_bf16_asm": "asm_moe_tkw1 ck_moe_2stages fused_topk",
    "aiter.mla": "mla_decode_fwd get_meta_param",
    "aiter.moonmath": "mla_decode_a16w8 mla_dcp_lse_merge_ranks",
    "aiter.ops.activation": "silu_and_mul gelu_and_mul gelu_tanh_and_mul situ_and_mul",
    "aiter.ops.attention": (
        "paged_attention_v1 paged_attention_rocm pa_fwd_asm get_mla_metadata_info_v1 get_mla_metadata_v1"
    ),
    "aiter.ops.cache": (
        "reshape_and_cache reshape_and_cache_flash reshape_and_cache_with_pertoken_quant "
        "concat_and_cache_mla fused_qk_rope_concat_and_cache_mla"
    ),
    "aiter.ops.enum": "ActivationType QuantType",
    "aiter.ops.flydsl.moe_common": "GateMode",
    "aiter.ops.fused_qk_norm_rope_cache_quant": "_fused_qk_rmsnorm",
    "aiter.ops.fused_qk_rmsnorm_group_quant": (
        "fused_qk_rmsnorm fused_qk_rmsnorm_group_quant fused_qk_rmsnorm_per_token_quant"
    ),
    "aiter.ops.gemm_op_a8w8": (
        "gemm_a8w8 gemm_a8w8_CK gemm_a8w8_bpreshuffle "
        "gemm_a8w8_blockscale gemm_a8w8_blockscale_CK gemm_a8w8_blockscale_bpreshuffle"
    ),
    "aiter.ops.mha": "flash_attn_varlen_func",
    "aiter.ops.moe_op": "topk_softmax topk_sigmoid ck_moe",
    "aiter.ops.norm": "layer_norm layernorm2d_fwd layernorm2d_fwd_with_add",
    "aiter.ops.pos_encoding": "rotary_embedding_fwd",
    "aiter.ops.quant": (
        "static_per_tensor_quant dynamic_per_tensor_quant dynamic_per_token_scaled_quant get_hip_quant "
        "per_tensor_quant_hip per_token_quant_hip per_group_quant_hip per_1x32_f4_quant_hip per_1x32_f4_quant"
    ),
    "aiter.ops.rmsnorm": (
        "rms_norm rmsnorm2d_fwd rmsnorm2d_fwd_with_add "
        "rmsnorm2d_fwd_with_dynamicquant rmsnorm2d_fwd_with_add_dynamicquant"
    ),
    "aiter.ops.rope": "rope_cached_positions_2c_fwd_inplace",
    "aiter.ops.shuffle": "shuffle_weight shuffle_weight_a16w4 shuffle_scale shuffle_scale_a16w4",
    "aiter.ops.topk": "grouped_topk biased_grouped_topk",
    "aiter.ops.triton.activation": "act_mul_and_fp8_group_quant",
    "aiter.ops.triton.batched_gemm_a16wfp4": "batched_gemm_a16wfp4",
    f"aiter.ops.triton.{BATCHED_FP8}": BATCHED_FP8,
    "aiter.ops.triton.fused_fp8_quant": "fused_rms_fp8_group_quant",
    "aiter.ops.triton.fused_kv_cache": "fused_qk_rope_reshape_and_cache",
    "aiter.ops.triton.fusions.fused_kv_cache": "fused_qk_rope_reshape_and_cache",
    "aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale": "gemm_a8w8_blockscale",
    "aiter.ops.triton.gemm.batched.batched_gemm_a16wfp4": "batched_gemm_a16wfp4",
    f"aiter.ops.triton.gemm.batched.{BATCHED_FP8}": BATCHED_FP8,
    "aiter.ops.triton.gemm_a8w8_blockscale": "gemm_a8w8_blockscale",
    "aiter.ops.triton.quant": "dynamic_mxfp4_quant fused_rms_fp8_group_quant",
    "aiter.ops.triton.quant.fused_fp8_quant": "fused_rms_fp8_group_quant",
    "aiter.ops.triton.quant.quant": "dynamic_mxfp4_quant",
    "aiter.ops.triton.rope": "rope_cached_thd_positions_offsets_2c_fwd_inplace",
    "aiter.ops.triton.rope.rope": "rope_cached_thd_positions_offsets_2c_fwd_inplace",
    "aiter.tuned_gemm": "tgemm",
    "aiter.utility.dtypes": "bf16 fp16 fp32 i8 i32 u8 i4x2 fp4x2 fp8_e8m0",
    "aiter.utility.fp4_utils": "e8m0_shuffle",
}


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def test_install_gives_every_path_and_opens_no_back_end():
    run(f"""
        import importlib, importlib.util, pathlib, sys, torch, tenon.aiter
        assert "aiter" not in sys.modules and not hasattr(torch.ops.aiter, "paged_attention_v1")
        tenon.aiter.install()
        tenon.aiter.install()

        import aiter
        assert aiter is tenon.aiter and importlib.util.find_spec("aiter")
        assert hasattr(torch.ops.aiter, "paged_attention_v1")
        for path, names in {PATHS}.items():
            module = importlib.import_module(path)
            assert module is importlib.import_module("tenon." + path), path
            assert all(hasattr(module, name) for name in names.split()), path
        assert importlib.util.find_spec("aiter.no_such_module") is None

        def opened():
            return "libtenon_cpu" in pathlib.Path("/proc/self/maps").read_text()

        assert not opened() and not torch.cuda.is_initialized()
        aiter.dtypes.fp8
        assert opened()
    """)


def test_install_does_not_replace_an_aiter_in_use():
    run("""
        import sys, types, pytest, torch, tenon.aiter
        other = sys.modules["aiter"] = types.ModuleType("aiter")
        with pytest.raises(RuntimeError, match="before `import aiter`"):
            tenon.aiter.install()
        assert sys.modules["aiter"] is other and not hasattr(torch.ops.aiter, "paged_attention_v1")
    """)


def test_fp8_follows_a_gfx942():
    run("""
        import torch, tenon
        card = tenon.Backend("hip", "cuda", torch.float8_e4m3fnuz, ("gfx942",), "")
        absent = tenon.Backend("cuda", "cuda", torch.float8_e4m3fn, (), "no device")
        tenon.backends = lambda: [absent, card]
        from tenon.aiter import dtypes
        assert dtypes.d_dtypes["fp8"] == dtypes.fp8 == torch.float8_e4m3fnuz
    """)


@pytest.mark.parametrize(
    "module",
    [
        "attention",
        "cache",
        "fused_qk_rmsnorm_group_quant",
        "gemm_op_a8w8",
        "moe_op",
        "quant",
        "rmsnorm",
        "topk",
    ],
)
def test_the_package_has_its_modules_names(module):
    for name in PATHS[f"aiter.ops.{module}"].split():
        assert getattr(aiter, name) is getattr(getattr(aiter.ops, module), name)


def test_dtypes():
    default = next(backend for backend in tenon.backends() if backend.devices)
    assert aiter.dtypes.fp8 == default.fp8
    assert aiter.dtypes.d_dtypes["bf16"] == aiter.dtypes.bf16 == torch.bfloat16
    assert aiter.dtypes.d_dtypes["fp4x2"] == torch.float4_e2m1fn_x2
    assert not hasattr(aiter.dtypes, "fp9")


def test_enums_have_aiters_values():
    quant = "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128"
    assert " ".join(aiter.QuantType(value).name for value in range(8)) == quant
    assert (
        " ".join(aiter.ActivationType(value).name for value in range(-1, 4)) == "No Silu Gelu Swiglu Situv2"
    )
    assert [GateMode.SEPARATED.value, GateMode.INTERLEAVE.value] == ["separated", "interleave"]


def test_functions_with_old_keywords_show_the_current_signature():
    assert list(inspect.signature(aiter.layer_norm).parameters)[3] == "epsilon"
    assert list(inspect.signature(aiter.pa_fwd_asm).parameters)[:3] == ["Q", "K", "V"]
