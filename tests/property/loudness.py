"""Takes a drawn fp16 call to the top of the type's range, where an intermediate in fp16 would overflow.

A recipe takes `build`, which makes the call with any settings changed, and the drawn settings. Where a
builder has no setting for it, the recipe multiplies inputs and expectations by powers of two, which is exact.
"""

import math

import torch

from tenon import reference
from tenon._testing.activation import activation_slack
from tenon._testing.judge import Near
from tenon._testing.memory import FP16, amplify
from tenon._testing.quant import expect_quantized, uneven

LARGEST = torch.finfo(FP16).max


def _named(call, names):
    tensors = call.tensors()
    return [tensors[name] for name in names.split() if name in tensors and tensors[name].numel()]


def _about(expectations, outputs):
    return [e for e in expectations if any(e.tensor.data_ptr() == out.data_ptr() for out in outputs)]


def _raise(call, inputs, outputs=""):
    """Multiply these tensors, and what is expected of those, by the most that fp16 allows, and return it."""
    inputs, outputs = _named(call.settled(), inputs), _named(call, outputs)
    sizes = [x.double() for x in inputs if x.dtype == FP16]
    sizes += [e.value.abs() + e.slack for e in _about(call.expectations, outputs) if e.tensor.dtype == FP16]
    top = max((size.nan_to_num().abs().max().item() for size in sizes), default=0.0)
    gain = max(min(2.0 ** math.floor(math.log2(LARGEST / max(top, 1e-9))), 2.0**20), 1.0)

    for e in _about(call.expectations, outputs):
        e.value, e.slack = e.value * gain, e.slack * gain
    for x in inputs:
        amplify(x, gain)
    return gain


def _raise_either(call, scale, rows, outputs=""):
    """`_raise` for the scale of some rows if they have one, and else for the rows unless they are codes."""
    if _named(call, scale):
        return _raise(call, scale, outputs)
    return _raise(call, rows, outputs) if all(x.dtype == FP16 for x in _named(call, rows)) else 1.0


def _proportional(inputs, outputs):
    def recipe(build, _):
        call = build()
        _raise(call, inputs, outputs)
        return call

    return recipe


def _with(**changes):
    return lambda build, _: build(**changes)


def _activation_options(call):
    return {k: v for k, v in call.arguments.items() if k in ("activation", "limit", "beta", "linear_beta")}


def gated_activation(build, _):
    call = build().but()
    x, options = call["x"], _activation_options(call)
    gate, up = x.tensor_split(2, -1)
    amplify(gate, 2.0**14)
    up.copy_(-torch.rand(up.shape))
    value = reference.gated_activation(x, **options)
    return call.expect(Near(call["out"], value, activation_slack(x, value, **options)))


def gated_activation_quantize(build, _):
    call = build().but()
    x, options = call["x"], _activation_options(call)
    amplify(x, 2.0**12)
    value = reference.gated_activation(x, **options)
    slack = activation_slack(x, value, **options)
    return call.expect(*expect_quantized(call["out"], call["scheme"], value, slack))


def quantize(build, settings):
    return build(values=(uneven(settings["shape"]) * 2.0**12).clamp(-LARGEST, LARGEST))


def rms_norm_quantize(build, settings):
    only_codes = not settings.get("normed") and not settings.get("second")
    return build(norm=settings["norm"] | {"std": 2000.0} | ({"weight_offset": 6e4} if only_codes else {}))


def linear(build, _):
    call = build()
    for operand in ("x", "weight"):
        _raise(call, f"{operand} bias", "out")
    return call


def batched_linear(build, _):
    call = build(out_scale=0.3)
    _raise(call, "x bias out_scale")
    return call


def attention(build, settings):
    call = build(scale=settings["size"] ** -0.5 if settings["scale"] is None else settings["scale"])
    call.arguments["scale"] /= _raise(call, "q") * _raise_either(call, "cache.k_scale", "k cache.k")
    _raise_either(call, "cache.v_scale", "v cache.v", "out")
    return call


def mla_attention(build, _):
    call = build()
    queries = _raise_either(call, "q_scale", "q_latent q_rope")
    call.arguments["scale"] /= queries * _raise_either(call, "kv_scale", "cache", "out")
    return call


def write_cache(build, _):
    call = build()
    for side in "kv":
        match [scale.dim() for scale in _named(call, f"cache.{side}_scale")]:
            case []:
                _raise(call, side, f"cache.{side}")
            case [3]:
                _raise(call, side, f"cache.{side}_scale")
            case _:
                _raise(call, f"{side} cache.{side}_scale")
    return call


def rope_and_cache(build, settings):
    scales = settings["scales"] if settings["scales"] in ("token", "token_by_head") else "scalar"
    return build(k_gain=2.0**15, k_out=False, scales=scales)


def write_mla_cache(build, _):
    call = build()
    _raise(call, "kv_latent k_rope kv_scale", "" if _named(call, "kv_scale") else "cache")
    return call


def route(build, settings):
    """Sigmoids this far out may all be 0 in fp32, which leaves nothing to renormalise."""
    return build(
        std=12_000.0, bias=None, renormalize=settings["renormalize"] and settings["scoring"] == "softmax"
    )


RECIPES = {
    **dict.fromkeys(["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"], _with(std=2000.0)),
    "gated_activation": gated_activation,
    "linear": linear,
    "scaled_linear": _proportional("x.scales bias", "out"),
    "batched_linear": batched_linear,
    "quantize": quantize,
    "rms_norm_quantize": rms_norm_quantize,
    "gated_activation_quantize": gated_activation_quantize,
    "rope": _proportional("q k", "q_out k_out"),
    "write_cache": write_cache,
    "rope_and_cache": rope_and_cache,
    "varlen_attention": attention,
    "paged_attention": attention,
    "merge_attention": _proportional("a b", "out"),
    "mla_attention": mla_attention,
    "write_mla_cache": write_mla_cache,
    "mla_prepare": _with(gain=2.0**15, fp8=True, fp8_q=True, scales=True),
    "merge_parts": _proportional("parts", "out"),
    "route": route,
    "moe": _with(loud=True),
}

# These do no arithmetic on fp16.
MOVERS = ("shuffle_weight", "convert_fp8", "shuffle_scales", "sort_experts")
