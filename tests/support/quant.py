"""Builds calls of the quantisers. A `codes` setting is a type, or "fp8" or "other" for a flavour of it."""

import torch

import tenon
from tenon import Quantized, Scheme, SecondNorm, _library, reference
from tenon.reference._quant import E8M0, FP4, decode, encode, group_amax, scales_for, spread
from tests.support.calls import Call
from tests.support.cases import BF16, FP32
from tests.support.judge import Between, Same
from tests.support.memory import int32, normal, placed, poisoned, scalar
from tests.support.rowwise import activation_slack, rms_norm_call


def code_type(fp8_type, codes):
    return fp8_type(codes == "other") if isinstance(codes, str) else codes


def uneven(shape):
    """Each run of 8 has its own magnitude, as has each row, so that a neighbour's scale is far off."""
    runs = torch.randint(-3, 4, (*shape[:-1], shape[-1] // 8 + 1)).repeat_interleave(8, -1)[..., : shape[-1]]
    return torch.randn(shape) * 2.0 ** (runs + torch.randint(-3, 4, (*shape[:-1], 1)))


def _target(
    fp8_type, shape, codes="fp8", group="token", rule="exact", static=None, by_column=False, **placement
):
    """Return a scheme, and poisoned memory for its results."""
    rows, width = shape
    dtype, scale_type = code_type(fp8_type, codes), FP32 if rule == "exact" else E8M0
    out = poisoned((rows, width // 2 if dtype == FP4 else width), dtype, **placement)
    if static is not None:
        scheme = Scheme(dtype, "tensor", static_scale=scalar(static))
        return scheme, Quantized(out, scheme.static_scale)
    groups = -(-width // group) if isinstance(group, int) else 1
    if group == "tensor":
        scales = poisoned((1,), scale_type)
    elif by_column:
        scales = poisoned((groups, rows), scale_type, **placement).T
    else:
        scales = poisoned((rows, groups), scale_type, **placement)
    return Scheme(dtype, group, rule, by_column), Quantized(out, scales)


def code_range(scheme, low, high):
    """Return the least and greatest codes, and scales, that numbers from `low` to `high` can get."""
    scales = [scheme.static_scale] * 2
    if scheme.static_scale is None:
        sizes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
        scales = [scales_for(group_amax(size, scheme.group), scheme.dtype, scheme.rule) for size in sizes]
    inverses = [spread(scale, low.shape).reciprocal().float() for scale in scales]
    corners = torch.stack([end * inverse for end in (low, high) for inverse in inverses])
    return [decode(encode(end.float(), scheme.dtype)) for end in corners.aminmax(dim=0)], scales


def expect_quantized(out, scheme, value, slack):
    """Expect the quantisation of numbers within `slack` of `value`. Only a tie leaves any choice."""
    codes, scales = code_range(scheme, value - slack, value + slack)
    computed = [Between(out.scales, *map(decode, scales))] if scheme.static_scale is None else []
    return [Between(out.codes, *codes), *computed]


def quantize_call(fp8_type, shape=(3, 64), dtype=BF16, values=None, live=None, pad=0, offset=0, **target):
    """`values` replaces the random x. `live` is live_rows and its factor; dead rows hold a huge number."""
    x = placed(uneven(shape) if values is None else values, dtype, pad=pad, offset=offset)
    scheme, out = _target(fp8_type, x.shape, **target, pad=pad, offset=offset)
    options = {"live_rows": int32([live[0]]), "live_rows_factor": live[1]} if live else {}
    codes, scales = reference.quantize(x, scheme, **options)
    x[len(codes) :] = 6e4
    call = Call(tenon.quantize, x, scheme, out=out, **options)
    call.expect(Between(out.codes[: len(codes)], decode(codes), decode(codes)))
    if scheme.static_scale is not None or not x.numel():  # An empty call writes not even a tensor's scale.
        return call
    return call.expect(Between(out.scales[: len(scales)], decode(scales), decode(scales)))


def norm_quantize_call(fp8_type, shape=(3, 64), norm=None, normed=False, second=0, sliced=False, **target):
    """`norm` holds settings of `rms_norm_call`, and `second` is the width of the second norm.

    If `sliced`, both inputs are columns of one matrix. With codes=None nothing is quantised.
    """
    norm = norm or {}
    first = rms_norm_call(shape, **norm)
    arguments = dict(first.arguments)
    *sums, result = first.expectations
    arguments |= {"normed": first["out"] if normed else None, "out": None, "scheme": None}
    expectations = [*sums, result] if normed else sums
    if target.get("codes", "fp8") is not None:
        placement = {key: norm.get(key, 0) for key in ("pad", "offset")}
        arguments["scheme"], arguments["out"] = _target(fp8_type, shape, **target, **placement)
        expectations += expect_quantized(arguments["out"], arguments["scheme"], result.value, result.slack)
    if second:
        other = rms_norm_call((shape[0], second), **norm | {"add": False, "eps": 0.25})
        x = other["x"]
        if sliced:
            matrix = placed(torch.cat([first["x"], x], 1), pad=64)
            arguments["x"], x = matrix.split([shape[1], second], 1)
        arguments["second"] = SecondNorm(x, other["weight"], other["out"], other["eps"])
        expectations += other.expectations
    return Call(tenon.rms_norm_quantize, **arguments).expect(*expectations)


def activation_quantize_call(fp8_type, shape=(3, 64), dtype=BF16, options=None, pad=0, offset=0, **target):
    """`shape` is the result's, and `options` are those of the activation."""
    options = options or {}
    x = normal((shape[0], 2 * shape[1]), dtype, std=3.0, pad=pad, offset=offset)
    scheme, out = _target(fp8_type, shape, **target, pad=pad, offset=offset)
    value = reference.gated_activation(x, **options)
    call = Call(tenon.gated_activation_quantize, x, scheme, out=out, **options)
    return call.expect(*expect_quantized(out, scheme, value, activation_slack(x, value, **options)))


def convert_fp8(codes, out=None):
    """The operator behind `tenon.convert_fp8`, which has no `out` of its own."""
    if out is None:
        out = codes.new_empty(codes.shape, dtype=_other_flavour(codes.dtype))
    _library.call(_library.ops.convert_fp8.default, out, codes)
    return out


def _other_flavour(dtype):
    return torch.float8_e4m3fn if dtype == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz


def convert_call(dtype=torch.float8_e4m3fn, shape=(4, 64), offset=0):
    """The codes count through every byte."""
    data = (torch.arange(shape[0] * shape[1]) % 256).to(torch.uint8).view(shape)
    codes = placed(data.view(dtype), offset=offset)
    out = placed(torch.ones(shape), _other_flavour(dtype), offset=offset)
    expected = decode(reference.convert_fp8(Quantized(codes, scalar(1)), out.dtype).codes)
    return Call(convert_fp8, codes, out).expect(Between(out, expected, expected))


def shuffle_scales_call(shape=(32, 8), dtype=E8M0, padded=None, pad=0, **options):
    """`padded` is the shape of an output that is larger than it need be."""
    data = torch.full(padded or shape, 127, dtype=torch.uint8)
    data[: shape[0], : shape[1]] = torch.randint(255, shape, dtype=torch.uint8)
    scales = placed(data[: shape[0], : shape[1]].view(dtype), pad=pad, offset=pad)
    expected = reference.shuffle_scales(data.view(dtype), **options)
    out = poisoned(expected.shape, dtype, offset=pad)
    return Call(tenon.shuffle_scales, scales, out=out, **options).expect(Same(out, expected))
