"""Builds calls of the quantisers. A `codes` setting is a type, or "fp8" or "other" for a flavour of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Quantized, Scheme, SecondNorm, reference
from tenon._testing.activation import activated
from tenon._testing.call import Call
from tenon._testing.judge import Between, Expectation, Same
from tenon._testing.memory import BF16, FP32, Fp8Type, int32, normal, placed, poisoned, scalar
from tenon._testing.norm import rms_norm_call, rms_norm_expectations
from tenon.ops import _core
from tenon.reference._quant import E8M0, FP4, decode, encode, group_amax, scales_for, spread


def code_type(fp8_type: Fp8Type, codes: torch.dtype | str) -> torch.dtype:
    return fp8_type(codes == "other") if isinstance(codes, str) else codes


def uneven(shape: Sequence[int]) -> Tensor:
    """Each run of 8 has its own magnitude, as has each row, so that a neighbour's scale is far off."""
    runs = torch.randint(-3, 4, (*shape[:-1], shape[-1] // 8 + 1)).repeat_interleave(8, -1)[..., : shape[-1]]
    return torch.randn(shape) * 2.0 ** (runs + torch.randint(-3, 4, (*shape[:-1], 1)))


def _target(
    fp8_type: Fp8Type,
    shape: Sequence[int],
    codes: torch.dtype | str = "fp8",
    group: Any = "token",
    rule: Any = "exact",
    static: float | None = None,
    by_column: bool = False,
    **placement: int,
) -> tuple[Scheme, Quantized]:
    """Return a scheme, and poisoned memory for its results."""
    rows, width = shape
    dtype, scale_type = code_type(fp8_type, codes), FP32 if rule == "exact" else E8M0
    out = poisoned((rows, width // 2 if dtype == FP4 else width), dtype, **placement)
    if static is not None:
        scale = scalar(static)
        return Scheme(dtype, "tensor", static_scale=scale), Quantized(out, scale)
    groups = -(-width // group) if isinstance(group, int) else 1
    if group == "tensor":
        scales = poisoned((1,), scale_type)
    elif by_column:
        scales = poisoned((groups, rows), scale_type, **placement).T
    else:
        scales = poisoned((rows, groups), scale_type, **placement)
    return Scheme(dtype, group, rule, by_column), Quantized(out, scales)


def code_range(scheme: Scheme, low: Tensor, high: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Return the least and greatest codes, and scales, that numbers from `low` to `high` can get."""
    if scheme.static_scale is None:
        sizes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
        scales = [scales_for(group_amax(size, scheme.group), scheme.dtype, scheme.rule) for size in sizes]
    else:
        scales = [scheme.static_scale] * 2
    inverses = [spread(scale, low.shape).reciprocal().float() for scale in scales]
    corners = torch.stack([end * inverse for end in (low, high) for inverse in inverses])
    return [decode(encode(end.float(), scheme.dtype)) for end in corners.aminmax(dim=0)], scales


def expect_quantized(out: Quantized, scheme: Scheme, value: Tensor, slack: Tensor | float) -> list[Between]:
    """Expect the quantisation of numbers within `slack` of `value`. Only a tie leaves any choice."""
    codes, scales = code_range(scheme, value - slack, value + slack)
    computed = [Between(out.scales, *map(decode, scales))] if scheme.static_scale is None else []
    return [Between(out.codes, *codes), *computed]


def _quantize_expectations(call: Call) -> Iterator[Between]:
    out, (codes, scales) = call["out"], map(decode, reference.quantize(**call.without("out")))
    yield Between(out.codes[: len(codes)], codes, codes)
    if call["scheme"].static_scale is None and call["x"].numel():  # An empty call writes no scale at all.
        yield Between(out.scales[: len(scales)], scales, scales)


def quantize_call(
    fp8_type: Fp8Type,
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    values: Tensor | None = None,
    live: tuple[int, int] | None = None,
    pad: int = 0,
    offset: int = 0,
    **target: Any,
) -> Call:
    """`values` replaces the random x. `live` is live_rows and its factor; dead rows hold a huge number."""
    x = placed(uneven(shape) if values is None else values, dtype, pad=pad, offset=offset)
    scheme, out = _target(fp8_type, x.shape, **target, pad=pad, offset=offset)
    options = {}
    if live:
        options = {"live_rows": int32([live[0]]), "live_rows_factor": live[1]}
        x[max(live[0] * live[1], 0) :] = 6e4
    return Call(tenon.quantize, x, scheme, out=out, **options).expect_later(_quantize_expectations)


def norm_quantize_call(
    fp8_type: Fp8Type,
    shape: Sequence[int] = (3, 64),
    norm: dict[str, Any] | None = None,
    normed: bool = False,
    second: int = 0,
    sliced: bool = False,
    **target: Any,
) -> Call:
    """`norm` holds settings of `rms_norm_call`, and `second` is the width of the second norm.

    If `sliced`, both inputs are columns of one matrix. With codes=None nothing is quantised.
    """
    norm = norm or {}
    first = rms_norm_call(shape, **norm)
    arguments = first.arguments | {"normed": first["out"] if normed else None, "out": None, "scheme": None}
    if target.get("codes", "fp8") is not None:
        placement = {key: norm.get(key, 0) for key in ("pad", "offset")}
        arguments["scheme"], arguments["out"] = _target(fp8_type, shape, **target, **placement)
    if second:
        other_norm: dict[str, Any] = norm | {"add": False, "eps": 0.25}
        other = rms_norm_call((shape[0], second), **other_norm)
        x = other["x"]
        if sliced:
            matrix = placed(torch.cat([first["x"], x], 1), pad=64)
            arguments["x"], x = matrix.split([shape[1], second], 1)
        arguments["second"] = SecondNorm(x, other["weight"], other["out"], other["eps"])

    def expectations(call: Call) -> Iterator[Expectation]:
        *sums, result = rms_norm_expectations(first)
        yield from [*sums, result] if normed else sums
        if call["scheme"]:
            yield from expect_quantized(
                call["out"], call["scheme"], torch.as_tensor(result.value), result.slack
            )
        if second:
            yield from other.expectations

    return Call(tenon.rms_norm_quantize, **arguments).expect_later(expectations)


def activation_quantize_call(
    fp8_type: Fp8Type,
    shape: Sequence[int] = (3, 64),
    dtype: torch.dtype = BF16,
    options: dict[str, Any] | None = None,
    std: float = 3.0,
    pad: int = 0,
    offset: int = 0,
    **target: Any,
) -> Call:
    """`shape` is the result's, and `options` are those of the activation."""
    options = options or {}
    x = normal((shape[0], 2 * shape[1]), dtype, std=std, pad=pad, offset=offset)
    scheme, out = _target(fp8_type, shape, **target, pad=pad, offset=offset)
    call = Call(tenon.gated_activation_quantize, x, scheme, out=out, **options)
    return call.expect_later(lambda _: expect_quantized(out, scheme, *activated(x, **options)))


def convert_fp8(codes: Tensor, out: Tensor | None = None) -> Tensor:
    """The operator behind `tenon.convert_fp8`, which has no `out` of its own."""
    if out is None:
        out = codes.new_empty(codes.shape, dtype=_other_flavour(codes.dtype))
    _core.convert_fp8(out=out, codes=codes)
    return out


def _other_flavour(dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if dtype == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz


def convert_call(
    dtype: torch.dtype = torch.float8_e4m3fn, shape: Sequence[int] = (4, 64), offset: int = 0
) -> Call:
    """The codes count through every byte."""
    data = (torch.arange(shape[0] * shape[1]) % 256).to(torch.uint8).view(shape)
    codes = placed(data.view(dtype), offset=offset)
    out = placed(torch.ones(shape), _other_flavour(dtype), offset=offset)
    expected = decode(reference.convert_fp8(Quantized(codes, scalar(1)), out.dtype).codes)
    return Call(convert_fp8, codes, out).expect(Between(out, expected, expected))


def shuffle_scales_call(
    shape: Sequence[int] = (32, 8),
    dtype: torch.dtype = E8M0,
    padded: Sequence[int] | None = None,
    pad: int = 0,
    **options: Any,
) -> Call:
    """`padded` is the shape of an output that is larger than it need be."""
    data = torch.full(padded or shape, 127, dtype=torch.uint8)
    data[: shape[0], : shape[1]] = torch.randint(255, shape, dtype=torch.uint8)
    scales = placed(data[: shape[0], : shape[1]].view(dtype), pad=pad, offset=pad)
    expected = reference.shuffle_scales(data.view(dtype), **options)
    out = poisoned(expected.shape, dtype, offset=pad)
    return Call(tenon.shuffle_scales, scales, out=out, **options).expect(Same(out, expected))
