"""Quantisers, alone or fused with the norm or activation before them. Inputs are matrices [M, N]."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import e8m0_as_bytes, new_result, new_scales, size
from tenon.ops.activation import Activation

ScaleRule = Literal["exact", "round_up", "round_down", "ceil", "even", "nearest"]


class Quantized(NamedTuple):
    """Codes in int8, fp8 or packed fp4, and the scales that multiply them."""

    codes: Tensor
    scales: Tensor


class Scheme(NamedTuple):
    """How to quantise: codes = x * (1 / scale), rounded to nearest even and saturated.

    `dtype` is int8, an e4m3 flavour or `float4_e2m1fn_x2` (codes [M, N/2]). `group` is "tensor" (scales [1]),
    "token" ([M, 1]) or a power of two from 8 to 256 ([M, ceil(N / group)]). The "exact" rule gives the fp32
    scale max(amax, 1e-10) / the largest code; the others give powers of two in `float8_e8m0fnu`.
    `column_major` sets the strides of scales that are allocated.
    A `static_scale`, for "tensor", is used as it is. A token or group with NaN or infinity gets a scale
    of NaN; a tensor's scale is computed from its finite values.
    """

    dtype: torch.dtype
    group: Literal["tensor", "token"] | int = "token"
    rule: ScaleRule = "exact"
    column_major: bool = False
    static_scale: Tensor | None = None


def _target(
    operator: str, x: Tensor, width: int, scheme: Scheme, out: Quantized | None, gaps: bool = False
) -> tuple[Quantized, dict[str, Any]]:
    """Return the result, and the operator's arguments for it."""
    group = {"tensor": -1, "token": 0}.get(scheme.group) if isinstance(scheme.group, str) else scheme.group
    if group is None or (isinstance(scheme.group, int) and group < 1):
        raise ValueError(
            f"{operator}: group is {scheme.group!r}, expected 'tensor', 'token' or a power of two"
        )
    if out is None:
        rows = size(x, 0)
        packed = scheme.dtype == torch.float4_e2m1fn_x2
        codes = new_result(x, (rows, width // 2 if packed else width), scheme.dtype, gaps=gaps)
        dtype = torch.float32 if scheme.rule == "exact" else torch.float8_e8m0fnu
        groups = (width + group - 1) // group if group > 0 else 1
        if scheme.static_scale is not None:
            scales = scheme.static_scale
        elif group < 0:
            scales = new_scales(x, (1,), dtype, gaps=False)
        elif scheme.column_major:
            scales = new_scales(x, (groups, rows), dtype, gaps=gaps).T
        else:
            scales = new_scales(x, (rows, groups), dtype, gaps=gaps)
        out = Quantized(codes, scales)
    elif out.codes.dtype != scheme.dtype:
        raise ValueError(
            f"{operator}: codes has type {out.codes.dtype}, expected the scheme's {scheme.dtype}"
        )
    target = {"codes": out.codes, "static_scale": scheme.static_scale, "group": group, "rule": scheme.rule}
    if scheme.static_scale is not None:
        return Quantized(out.codes, scheme.static_scale), target
    target["scales"] = e8m0_as_bytes(out.scales)
    return out, target


def quantize(
    x: Tensor,
    scheme: Scheme,
    *,
    live_rows: Tensor | None = None,
    live_rows_factor: int = 1,
    out: Quantized | None = None,
) -> Quantized:
    """Quantise x. Rows from `live_rows` (one int32) times `live_rows_factor` on are not read.

    They get codes of 0 and scales of 1, or in a caller's `out` are left as they are.
    """
    out, target = _target("quantize", x, size(x, -1), scheme, out, gaps=live_rows is not None)
    _core.quantize(x=x, live_rows=live_rows, live_rows_factor=live_rows_factor, **target)
    return out


class SecondNorm(NamedTuple):
    """An independent RMSNorm of x [M, N2] into `out`, done in the same launch and never quantised."""

    x: Tensor
    weight: Tensor | None
    out: Tensor
    eps: float = 1e-6


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    scheme: Scheme | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_steps: bool = False,
    second: SecondNorm | None = None,
    residual_out: Tensor | None = None,
    normed: Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized | None:
    """Quantise RMSNorm(x + residual) straight from fp32, in one launch.

    With a `residual`, `residual_out` gets the sum. If given, `normed` gets the unquantised result; with no
    `scheme` that is the only one, and None is returned.
    """
    target: dict[str, Any] = {"group": 0, "rule": "exact"}
    if scheme is not None:
        out, target = _target("rms_norm_quantize", x, size(x, -1), scheme, out)
    elif out is not None:
        raise ValueError("rms_norm_quantize: out is given, expected none without a scheme")
    second_x, second_weight, second_out, second_eps = (None, None, None, 0.0) if second is None else second
    _core.rms_norm_quantize(
        normed=normed, x=x, weight=weight, residual=residual, residual_out=residual_out, eps=eps,
        weight_offset=weight_offset, round_steps=round_steps, second_x=second_x, second_weight=second_weight,
        second_out=second_out, second_eps=second_eps, **target,
    )  # fmt: skip
    return out


def gated_activation_quantize(
    x: Tensor,
    scheme: Scheme,
    activation: Activation = "silu",
    *,
    limit: float = 0.0,
    beta: float = 1.0,
    linear_beta: float = 0.0,
    out: Quantized | None = None,
) -> Quantized:
    """Quantise `gated_activation` of x [M, 2N] straight from fp32, in one launch."""
    out, target = _target("gated_activation_quantize", x, size(x, -1) // 2, scheme, out)
    _core.gated_activation_quantize(
        x=x, activation=activation, limit=limit, beta=beta, linear_beta=linear_beta, **target
    )
    return out


def convert_fp8(weight: Quantized, dtype: torch.dtype) -> Quantized:
    """Return the same values in the fp8 flavour `dtype`, exactly; for load time.

    e4m3fnuz's largest code has no match in e4m3fn, so that direction looks for it, synchronising,
    and refuses it.
    """
    codes, scales = weight
    if codes.dtype == dtype and dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        return weight
    if not scales.is_floating_point() or scales.element_size() == 1:
        raise ValueError(f"convert_fp8: scales has type {scales.dtype}, expected a 16- or 32-bit float")
    if codes.dtype == torch.float8_e4m3fnuz and bool(((codes.view(torch.uint8) & 0x7F) == 0x7F).any()):
        raise ValueError("convert_fp8: codes holds 240 or -240, expected values that float8_e4m3fn can match")
    out = codes.new_empty(codes.shape, dtype=dtype)
    _core.convert_fp8(out=out, codes=codes)
    return Quantized(out, scales.float() * (2.0 if dtype == torch.float8_e4m3fnuz else 0.5))


def shuffle_scales(scales: Tensor, *, interleaved_rows: int = 0, out: Tensor | None = None) -> Tensor:
    """Return e8m0 scales [rows, columns] in AITER's order, padded with ones to multiples of [32, 8].

    A larger `out` is padded further. With `interleaved_rows`, each run of that many rows first alternates
    blocks of 16 from its two halves (gate and up).
    """
    if out is None:
        out = scales.new_empty(((size(scales, 0) + 31) // 32 * 32, (size(scales, -1) + 7) // 8 * 8))
    _core.shuffle_scales(
        out=e8m0_as_bytes(out), scales=e8m0_as_bytes(scales), interleaved_rows=interleaved_rows
    )
    return out
