"""Bad input raises an error that names the operator and the argument, and nothing is written."""

import math
import re

import pytest
import torch

import tenon
from tenon._testing.attention import paged_call, varlen_call
from tenon._testing.cache import empty_cache, write_cache_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP16, FP32, Mirror, filled, int32, poisoned
from tenon._testing.mla import mla_call, prepare_call, write_mla_call
from tenon._testing.moe import moe_call
from tenon._testing.quant import quantize_call
from tenon._testing.rope import rope_and_cache_call, rope_call
from tenon._testing.routing import route_call
from tests.support.samples import SAMPLES, core_name

pytestmark = pytest.mark.once_per_device  # Validation comes before any back end.


def changed(arguments, name, value):
    """Return the arguments with one of them, which may be a field such as "cache.k", replaced."""
    outer, _, field = name.partition(".")
    return arguments | {outer: arguments[outer]._replace(**{field: value}) if field else value}


def but(call, name, value):
    return call.with_field(name, value)


def reported(name):
    """The name that errors use for an argument."""
    outer, _, field = name.partition(".")
    if outer in ("x", "weight") and field:
        return outer if field == "codes" else f"{outer}_scale"
    if outer == "second":
        return f"second_{field}"
    if name == "out.weights":
        return "pair_weights"
    return name if name in ("cache.k", "cache.v", "cache.layout") or outer in ("w1", "w2") else field or outer


def refuses(target, call, pattern, error=ValueError):
    __tracebackhide__ = True
    mirror = Mirror(target.device)
    with target.force(), pytest.raises(error, match=f"^{core_name(call)}: {pattern}.*, expected ."):
        call.operator(**mirror(call.arguments))
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize("operator", SAMPLES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool, torch.complex64], ids=str)
def test_every_tensor_has_its_type_checked(target, operator, dtype):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        refuses(
            target, but(call, name, torch.zeros(tensor.shape, dtype=dtype)), f"{reported(name)} has .*type"
        )


MAY_BE_SCALARS = {("convert_fp8", "codes"), ("scaled_linear", "x.scales"), ("scaled_linear", "weight.scales")}


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_tensor_has_its_rank_checked(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        refuses(target, but(call, name, tensor[(None,) * 7]), f"{reported(name)} has rank")
        if tensor.numel() > 1 and (operator, name) not in MAY_BE_SCALARS:
            refuses(
                target, but(call, name, tensor[(0,) * tensor.dim()]), f"{reported(name)} has (rank|shape)"
            )


# The sizes that nothing else in the sample call has to agree with
FREE_SIZES = {("slots", 0), ("block_table", 1), ("cache", 0), ("cache", 1)}
FREE_SIZES |= {("out.pairs", 0), ("out.weights", 0), ("out.block_experts", 0)}

# The tensors that may have any strides, besides LSEs and all of batched_linear's inputs
FREE_STRIDES = {"out.scales", "x.scales", "weight.scales", "w1.scales", "w2.scales", "part_lse"}


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_size_is_checked(target, operator):
    """Which of two tensors that disagree gets the blame is not specified."""
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        for dim in range(tensor.dim()):
            if (name, dim) not in FREE_SIZES and (operator, name) != ("moe", "expert_mask"):
                shape = [size + (axis == dim) for axis, size in enumerate(tensor.shape)]
                refuses(target, but(call, name, poisoned(shape, tensor.dtype)), r"[\w.]+ has shape \[")


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_last_stride_is_checked(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    for name, tensor in call.tensors().items():
        free = (
            name in FREE_STRIDES or name.startswith("lse") or (operator == "batched_linear" and name != "out")
        )
        if tensor.numel() > 1 and not free:
            spread = poisoned((*tensor.shape, 2), tensor.dtype)[..., 0]
            refuses(target, but(call, name, spread), f"{reported(name)} has strides")


@pytest.mark.parametrize("operator", SAMPLES)
def test_no_output_may_overlap_itself_or_another_argument(target, operator):
    call = SAMPLES[operator](target.fp8_type)
    tensors = call.tensors()
    outputs = [
        name
        for name, t in tensors.items()
        if any(e.tensor.data_ptr() == t.data_ptr() for e in call.expectations)
    ]
    assert outputs
    for name in outputs:
        output = tensors[name]
        refuses(target, but(call, name, output[:1].expand(output.shape)), f"{reported(name)} has strides")
        for other in tensors.keys() - {name}:
            # The two share only the last bytes of one and the first of the other.
            first, second = tensors[other].nbytes, output.nbytes
            start = (first - 1) // 8 * 8
            memory = poisoned((start + second + 8,), torch.uint8)
            both = but(call, other, memory[:first].view(tensors[other].dtype).view(tensors[other].shape))
            both = but(both, name, memory[start : start + second].view(output.dtype).view(output.shape))
            a, b = reported(name), reported(other)
            refuses(target, both, f"({a} overlaps {b}|{b} overlaps {a})")


@pytest.mark.parametrize("operator", SAMPLES)
def test_every_tensor_has_its_device_checked(target, operator):
    if not target.is_gpu:
        pytest.skip("mixing devices needs a GPU")
    call, mirror = SAMPLES[operator](target.fp8_type), Mirror(target.device)
    for name, tensor in call.tensors().items():
        pattern = f"^{core_name(call)}: (?=.*{reported(name)}).* is on .*, expected "
        with pytest.raises(ValueError, match=pattern):
            call.operator(**changed(mirror(call.arguments), name, tensor.clone()))
    assert call.but().faults(mirror) == []


@pytest.mark.parametrize("operator", SAMPLES)
def test_a_tensor_with_no_data_among_real_ones(target, operator):
    """A weight that was never loaded is on the meta device. It must not turn the call into a no-op."""
    call, mirror = SAMPLES[operator](target.fp8_type), Mirror(target.device)
    for name, tensor in call.tensors().items():
        with target.force(), pytest.raises(ValueError, match=f"^{core_name(call)}: .* is on .*, expected "):
            call.operator(**changed(mirror(call.arguments), name, tensor.to("meta")))
    assert call.but().faults(mirror) == []


# The operator, the argument, its value, and the start of the complaint
BAD_VALUES = [
    ("rms_norm", "eps", -1.0, "eps is -1"),
    ("rms_norm", "eps", math.nan, "eps is nan"),
    ("rms_norm", "weight_offset", math.inf, "weight_offset is inf"),
    ("add_layer_norm", "eps", math.inf, "eps is inf"),
    ("add_rms_norm", "residual", None, "residual_out is given"),
    ("gated_activation", "activation", "relu", "activation is 'relu'"),
    ("gated_activation", "limit", -1.0, "limit is -1"),
    ("gated_activation", "beta", 0.0, "beta is 0"),
    ("gated_activation", "beta", math.nan, "beta is nan"),
    ("gated_activation", "linear_beta", -2.0, "linear_beta is -2"),
    ("linear", "layout", "Shuffled", "layout is 'Shuffled'"),
    ("linear", "out_dtype", FP32, "out has type"),
    ("shuffle_weight", "block_rows", 0, "block_rows is 0"),
    ("shuffle_weight", "block_rows", 5, "weight has shape [32, 64]"),
    ("shuffle_weight", "block_rows", 2**32 + 16, "block_rows is 4294967312"),
    ("shuffle_weight", "chunk_bytes", 8, "chunk_bytes is 8"),
    ("shuffle_weight", "chunk_bytes", -16, "chunk_bytes is -16"),
    ("shuffle_weight", "chunk_bytes", 48, "weight has shape [32, 64]"),
    ("rope", "k", None, "k_out is given"),
    ("rope", "rotation.style", "llama", "style is 'llama'"),
    ("rope", "rotation.width", 31, "width is 31"),
    ("rope", "rotation.width", -2, "width is -2"),
    ("rope", "rotation.width", 66, "width is 66"),
    ("rope", "rotation.width", 48, "cos has shape [50, 32]"),
    ("rope_and_cache", "norm_eps", -1.0, "norm_eps is -1"),
    ("write_cache", "cache.layout", "NHD", "cache.layout is 'NHD'"),
    ("write_cache", "cache.layout", "hnd", "cache.k has shape [3, 16, 2, 64]"),
    ("write_cache", "cache.layout", "classic", "cache.k has shape [3, 16, 2, 64]"),
    ("paged_attention", "cache.layout", "shuffled", "cache.k has shape"),
    ("paged_attention", "cu_seqlens_q", None, "q has shape [3, 4, 64]"),
    ("paged_attention", "scale", math.nan, "scale is nan"),
    ("paged_attention", "scale", 1e39, "scale is inf"),
    ("paged_attention", "soft_cap", -1.0, "soft_cap is -1"),
    ("paged_attention", "window", (-2, 0), "window_left is -2"),
    ("varlen_attention", "window", (0, -2), "window_right is -2"),
    ("varlen_attention", "window", (2**32, 0), "window_left is 4294967296"),
    ("varlen_attention", "min_query_len", -1, "min_query_len is -1"),
    ("varlen_attention", "max_query_len", -1, "max_query_len is -1"),
    ("merge_attention", "tokens_with_a", -2, "tokens_with_a is -2"),
    ("quantize", "scheme.group", "row", "group is 'row'"),
    ("quantize", "scheme.group", 0, "group is 0"),
    ("quantize", "scheme.group", 48, "group is 48"),
    ("quantize", "scheme.group", 512, "group is 512"),
    ("quantize", "scheme.group", 16, "scales has shape [3, 2]"),
    ("quantize", "scheme.group", "token", "scales has shape [3, 2]"),
    ("quantize", "scheme.group", "tensor", "scales has shape [3, 2]"),
    ("quantize", "scheme.rule", "up", "rule is 'up'"),
    ("quantize", "scheme.rule", "even", "rule is one for fp4"),
    ("quantize", "scheme.rule", "round_up", "scales has type float32"),
    ("quantize", "scheme.dtype", torch.int8, "codes has type"),
    ("quantize", "live_rows_factor", 0, "live_rows_factor is 0"),
    ("rms_norm_quantize", "scheme.group", "tensor", "group is per tensor"),
    ("rms_norm_quantize", "scheme", None, "out is given"),
    ("rms_norm_quantize", "residual", None, "residual_out is given"),
    ("rms_norm_quantize", "second.eps", -1.0, "second_eps is -1"),
    ("gated_activation_quantize", "scheme.group", "tensor", "group is per tensor"),
    ("gated_activation_quantize", "limit", -1.0, "limit is -1"),
    ("shuffle_scales", "interleaved_rows", 16, "interleaved_rows is 16"),
    ("shuffle_scales", "interleaved_rows", 64, "interleaved_rows is 64"),
    ("scaled_linear", "out_dtype", FP32, "out has type"),
    ("batched_linear", "group", 48, "group is 48"),
    ("batched_linear", "group", -32, "group is -32"),
    ("mla_attention", "scale", math.inf, "scale is inf"),
    ("mla_attention", "max_query_len", -1, "max_query_len is -1"),
    ("mla_attention", "cu_seqlens_q", None, "q_latent has shape [3, 4, 512]"),
    ("mla_attention", "kv_lens", None, "kv_lens is missing"),
    ("mla_attention", "shard.rank", 2, "rank is 2"),
    ("mla_attention", "shard.rank", -1, "rank is -1"),
    ("mla_attention", "shard.ranks", 0, "ranks is 0"),
    ("mla_attention", "shard.interleave", 0, "interleave is 0"),
    ("mla_attention", "shard.interleave", 2**29, "interleave is 536870912"),
    ("mla_attention", "shard.global_lens", None, "global_lens is missing"),
    ("mla_prepare", "rotation.width", 66, "width is 66"),
    ("mla_prepare", "rotation.style", "llama", "style is 'llama'"),
    ("route", "top_k", 0, "ids has shape [5, 4]"),
    ("route", "scoring", "tanh", "scoring is 'tanh'"),
    ("route", "scale", math.nan, "scale is nan"),
    ("route", "groups", 0, "groups is 0"),
    ("route", "groups", 3, "groups is 3"),
    ("route", "groups", 16, "ids has shape [5, 4]"),
    ("route", "kept_groups", 0, "kept_groups is 0"),
    ("route", "kept_groups", 5, "kept_groups is 5"),
    ("route", "shared", -1, "shared is -1"),
    ("route", "shared", 16, "logits has shape [5, 16]"),
    ("sort_experts", "experts", 0, "experts is 0"),
    ("sort_experts", "experts", 2049, "experts is 2049"),
    ("sort_experts", "block", 0, "block is 0"),
    ("sort_experts", "block", 5, "pairs has shape [42]"),
    ("moe", "scheme", "fp8", "scheme is 'fp8'"),
    ("moe", "scheme", "none", "w1.weight has type int8"),
    ("moe", "scheme", "block", "w1.weight has type int8"),
    ("moe", "scheme", "mxfp4", "w1.weight has type int8"),
    ("moe", "scheme", "token", "h_scale is given"),
    ("moe", "layout", "Shuffled", "layout is 'Shuffled'"),
    ("moe", "shuffled_scales", True, "shuffled_scales is set"),
    ("moe", "activation", "relu", "activation is 'relu'"),
    ("moe", "limit", -1.0, "limit is -1"),
    ("moe", "beta", 0.0, "beta is 0"),
    ("moe", "w2.scales", None, "w2.scales is missing"),
]


@pytest.mark.parametrize(("operator", "name", "value", "complaint"), BAD_VALUES, ids=str)
def test_a_bad_value(target, operator, name, value, complaint):
    refuses(target, but(SAMPLES[operator](target.fp8_type), name, value), re.escape(complaint))


# Types that some argument takes, given to one that does not
BAD_TYPES = [
    ("rms_norm", "weight", FP32),
    ("add_rms_norm", "residual", FP16),
    ("layer_norm", "out", FP32),
    ("gated_activation", "out", FP16),
    ("linear", "x", FP32),
    ("linear", "weight", FP16),
    ("linear", "weight", torch.float8_e4m3fn),
    ("linear", "out", torch.int32),
    ("shuffle_weight", "out", FP16),
    ("rope", "q", FP32),
    ("rope", "rotation.positions", torch.int32),
    ("rope", "rotation.cos", FP16),
    ("rope", "rotation.sin", FP32),
    ("write_cache", "slots", torch.int32),
    ("write_cache", "cache.k", torch.uint8),
    ("write_cache", "cache.k", FP16),
    ("write_cache", "cache.v", torch.float8_e4m3fn),
    ("write_cache", "cache.k_scale", BF16),
    ("rope_and_cache", "q_norm_weight", FP32),
    ("varlen_attention", "q", FP32),
    ("varlen_attention", "k", FP16),
    ("varlen_attention", "cu_seqlens_q", torch.int64),
    ("varlen_attention", "sinks", BF16),
    ("paged_attention", "block_table", torch.int64),
    ("paged_attention", "kv_lens", torch.int64),
    ("paged_attention", "out", FP16),
    ("paged_attention", "lse", BF16),
    ("merge_attention", "b", FP16),
    ("quantize", "live_rows", torch.int64),
    ("quantize", "out.scales", BF16),
    ("rms_norm_quantize", "second.x", FP16),
    ("convert_fp8", "out", torch.float8_e4m3fn),
    ("shuffle_scales", "scales", FP32),
    ("scaled_linear", "x.codes", BF16),
    ("scaled_linear", "weight.codes", torch.float8_e4m3fn),
    ("scaled_linear", "weight.scales", BF16),
    ("batched_linear", "x", FP32),
    ("batched_linear", "weight.codes", torch.int8),
    ("mla_attention", "q_latent", FP32),
    ("mla_attention", "q_rope", BF16),
    ("mla_attention", "cache", FP16),
    ("mla_attention", "cache", torch.uint8),
    ("mla_attention", "out", FP32),
    ("mla_attention", "shard.global_lens", torch.int64),
    ("write_mla_cache", "k_rope", FP16),
    ("write_mla_cache", "slots", torch.int32),
    ("mla_prepare", "q_latent", FP16),
    ("mla_prepare", "q_out", FP16),
    ("merge_parts", "out", FP32),
    ("merge_parts", "part_lse", BF16),
    ("route", "ids", torch.int64),
    ("route", "weights", BF16),
    ("sort_experts", "expert_mask", torch.int64),
    ("moe", "x", FP32),
    ("moe", "x", torch.float8_e4m3fn),
    ("moe", "out", FP16),
    ("moe", "ids", torch.int64),
    ("moe", "weights", BF16),
    ("moe", "w2.weight", BF16),
    ("moe", "w1.scales", BF16),
]


@pytest.mark.parametrize(("operator", "name", "dtype"), BAD_TYPES, ids=str)
def test_a_type_that_does_not_fit(target, operator, name, dtype):
    call = SAMPLES[operator](target.fp8_type)
    complaint = f"{reported(name)} has type {str(dtype).removeprefix('torch.')}"
    refuses(target, but(call, name, poisoned(call.tensors()[name].shape, dtype)), complaint)


def test_an_error_says_what_came_and_what_was_expected(target):
    x, weight = (torch.ones(shape, dtype=BF16, device=target.device) for shape in [(3, 64), (32, 48)])
    with pytest.raises(ValueError, match=r"^linear: weight has shape \[32, 48\], expected \[\*, 64\]$"):
        tenon.linear(x, weight)


@pytest.mark.parametrize(
    ("codes", "x_shape", "weight_shape", "complaint"),
    [
        ("fp8", (3,), (256, 1), "x_scale has shape [3]"),
        ("fp8", (3, 1), (1, 256), "weight_scale has shape [1, 256]"),
        ("fp8", (4, 3), (2, 4), "x_scale has shape [4, 3]"),
        ("fp8", (3, 4), (4, 2), "weight_scale has shape [4, 2]"),
        ("fp8", (3, 4), (256, 4), "weight_scale has shape [256, 4]"),
        ("fp8", (3, 4), (256, 1), "weight_scale has shape [256, 1]"),
        ("fp8", (3, 1), (2, 4), "weight_scale has shape [2, 4]"),
        (torch.int8, (3, 4), (2, 4), "x_scale has shape [3, 4]"),
    ],
    ids=str,
)
def test_scales_of_the_wrong_shape(target, codes, x_shape, weight_shape, complaint):
    call = scaled_linear_call(target.fp8_type, 3, 256, 512, codes)
    call = but(
        but(call, "x.scales", filled(x_shape, 1, FP32)), "weight.scales", filled(weight_shape, 1, FP32)
    )
    refuses(target, call, re.escape(complaint))


def test_sizes_that_a_quantised_type_cannot_hold(target):
    refuses(target, scaled_linear_call(target.fp8_type, 1, 1, 2**17, torch.int8), "x has shape")
    call = quantize_call(target.fp8_type, codes=torch.float4_e2m1fn_x2)
    refuses(target, call.but(x=filled((3, 65), 1)), "x gives rows of 65")
    call = scaled_linear_call(target.fp8_type, k=48, shuffled=True)
    refuses(target, but(call, "weight.codes", poisoned((32, 32), target.fp8)), "weight has shape")


@pytest.mark.parametrize(
    ("settings", "name", "shape"),
    [
        ({}, "w1.weight", (4, 512, 128)),
        ({}, "w1.weight", (4, 160, 512)),
        ({}, "w2.weight", (4, 256, 512)),
        ({}, "w2.weight", (3, 512, 256)),
        ({"scheme": "token"}, "w1.scales", (4, 1, 512)),
        ({"scheme": "token"}, "w1.scales", (4, 2, 1)),
        ({"scheme": "tensor"}, "w2.scales", (1, 1, 1)),
        ({"scheme": "block"}, "w1.scales", (4, 512, 1)),
        ({"scheme": "block"}, "w2.scales", (4, 2, 4)),
        ({"scheme": "block", "quantised_x": True}, "x_scale", (5, 1)),
        ({"scheme": "token", "quantised_x": True}, "x_scale", (5, 4)),
        ({"scheme": "mxfp4"}, "w1.weight", (4, 512, 512)),
        ({"scheme": "mxfp4"}, "w2.scales", (4, 512, 16)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w2.scales", (4, 512, 8)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w2.scales", (2016, 8)),
        ({"scheme": "mxfp4", "shuffled_scales": True}, "w1.scales", (2048, 24)),
    ],
    ids=str,
)
def test_experts_of_the_wrong_shape(target, settings, name, shape):
    call = moe_call(target.fp8_type, size=(512, 256), **settings)
    wrong = but(call, name, poisoned(shape, call.tensors()[name].dtype))
    refuses(target, wrong, re.escape(f"{name} has shape {list(shape)}"))


def test_forms_that_experts_cannot_take(target):
    odd = moe_call(target.fp8_type, size=(64, 20))
    refuses(target, odd.but(layout="shuffled"), r"w1.weight has shape \[4, 40, 64\]")
    refuses(target, odd.but(interleaved=True), r"w1.weight has shape \[4, 40, 64\]")
    refuses(target, moe_call(target.fp8_type, gated=False).but(interleaved=True), "w1.weight has shape")
    refuses(target, moe_call(target.fp8_type, weight_pad=8).but(layout="shuffled"), "w1.weight has strides")
    refuses(target, moe_call(target.fp8_type, experts=70, top_k=65), r"ids has shape \[5, 65\]")
    call = moe_call(target.fp8_type, scheme="mxfp4", size=(64, 32), gated=False)
    call = but(call, "w1.weight", call["w1"].weight[:, :16])
    call = but(but(call, "w1.scales", call["w1"].scales[:, :16]), "w2.weight", call["w2"].weight[..., :8])
    refuses(target, call, r"w2.weight has shape \[4, 64, 8\]")


def test_scales_that_would_be_ignored_or_are_missing(target):
    one = filled((1,), 1, FP32)
    for name in ("q_scale", "kv_scale"):
        for build in (mla_call, prepare_call):
            refuses(target, but(build(target.fp8_type), name, one), f"{name} is given")
    for name in ("w1.scales", "x_scale", "h_scale"):
        refuses(target, but(moe_call(target.fp8_type), name, one), f"{name} is given")
    quantised = moe_call(target.fp8_type, scheme="token", quantised_x=True)
    refuses(target, quantised.but(x_scale=None), "x_scale is missing")


def test_the_limits_of_latents_and_of_routing(target):
    refuses(target, mla_call(target.fp8_type, size=(520, 8)), r"q_latent has shape \[2, 4, 520\]")
    refuses(target, mla_call(target.fp8_type, size=(8, 72)), r"q_rope has shape \[2, 4, 72\]")
    refuses(target, write_mla_call(target.fp8_type, size=(520, 8)), r"kv_latent has shape \[5, 520\]")
    refuses(
        target, mla_call(target.fp8_type, table="last_page").but(kv_lens=int32([5, 40])), "last_page_lens is"
    )
    refuses(target, route_call(experts=2049), r"logits has shape \[5, 2049\]")
    refuses(target, route_call(experts=70, top_k=65), r"ids has shape \[5, 65\]")


def test_heads_over_256_are_refused(target):
    refuses(target, varlen_call(size=264, v_size=64), r"q has shape \[14, 4, 264\]")
    refuses(target, varlen_call(v_size=264), r"v has shape \[14, 2, 264\]")
    refuses(target, rope_call(size=258), r"q has shape \[5, 4, 258\]")
    refuses(target, write_cache_call(target.fp8_type, v_size=257), "(cache.)?v has shape")


def test_query_heads_must_be_a_multiple_of_kv_heads(target):
    call = varlen_call()
    for kv_heads in (0, 3, 8):
        keys = filled((14, kv_heads, 64), 1)
        refuses(target, call.but(k=keys, v=keys), r"q has shape \[14, 4, 64\]")


def test_layouts_refuse_sizes_that_they_cannot_hold(target):
    shape = {"blocks": 3, "heads": 2, "size": 64}
    call = write_cache_call(target.fp8_type)
    refuses(target, call.but(cache=empty_cache("shuffled", BF16, page=12, **shape)), "cache.k has shape")
    refuses(target, call.but(cache=empty_cache("nhd", BF16, page=0, **shape)), "cache.k has shape")
    refuses(
        target,
        call.but(cache=empty_cache("nhd", BF16, page=16, scales="token", **shape)),
        "k_scale has shape",
    )
    narrow = write_cache_call(target.fp8_type, size=68)
    refuses(target, narrow.but(cache=empty_cache("classic", BF16, page=16, **shape)), "cache.k has shape")
    for n, k in [(24, 64), (32, 60)]:
        refuses(target, linear_call(n=n, k=k).but(layout="shuffled"), rf"weight has shape \[{n}, {k}\]")
    refuses(target, linear_call(pad=8).but(layout="shuffled"), "weight has strides")


def test_more_slots_than_tokens(target):
    call = write_cache_call(target.fp8_type)
    refuses(target, call.but(k=call["k"][:4], v=call["v"][:4]), r"slots has shape \[5\]")


def test_a_batch_needs_its_first_offset(target):
    refuses(
        target, varlen_call().but(cu_seqlens_q=int32([]), cu_seqlens_k=int32([])), "cu_seqlens_[qk] has shape"
    )


def test_only_some_outputs_may_be_their_inputs(target):
    attention, product = varlen_call(), linear_call(n=64, k=64)
    refuses(target, attention.but(out=attention["q"]), "out overlaps q")
    refuses(target, product.but(out=product["x"]), "out overlaps x")
    norm = SAMPLES["add_rms_norm"](target.fp8_type)
    refuses(target, norm.but(out=norm["x"], residual_out=norm["x"]), "out overlaps residual_out")
    fused = rope_and_cache_call(target.fp8_type, in_place=True)
    refuses(target, fused.but(zeros=fused["q"]), "q_out overlaps zeros")


def test_sizes_that_overflow(target):
    row = filled((1, 8), 1)
    refuses(target, Call(tenon.rms_norm, row.expand(2**31, 8), None, out=row), "x has shape")
    refuses(
        target, Call(tenon.linear, row.expand(2**20, 2**20, 8), row, out=filled((1, 1), 1)), "x has shape"
    )
    call = paged_call(target.fp8_type)
    k = call["cache"].k[:1].expand(2**27, -1, -1, -1)
    refuses(target, call.but(cache=tenon.KvCache(k, k)), "cache.k has shape")


def test_leading_dimensions_that_do_not_merge(target):
    x = filled((4, 3, 2, 64), 1)[:, :2]
    refuses(target, Call(tenon.rms_norm, x, None), "x has strides")
    product = linear_call(m=(4, 2))
    refuses(target, product.but(out=poisoned((4, 3, 32), BF16)[:, :2]), "out has strides")


def test_a_pointer_inside_an_element():
    x = torch.frombuffer(bytearray(64), dtype=BF16, offset=1, count=8)
    with pytest.raises(ValueError, match=r"^rms_norm: x has a null or misaligned pointer"):
        tenon.rms_norm(x, None)


def test_a_sparse_tensor():
    x = torch.ones(3, 8, dtype=BF16)
    with pytest.raises(ValueError, match=r"^linear: weight .*, expected a dense tensor"):
        tenon.linear(x, x.to_sparse())
