"""Quantisers. A scale multiplies its codes, and those that return do so as (codes, scales)."""

from collections.abc import Callable

import torch
from torch import Tensor

from tenon import Quantized, Scheme, quantize
from tenon.aiter._arguments import as_type, only
from tenon.aiter._fp8 import typed
from tenon.aiter._scales import fill, is_tiled, matrix, unpacked_width
from tenon.aiter.ops.enum import QuantType
from tenon.aiter.utility.fp4_utils import e8m0_shuffle
from tenon.ops._outputs import new_result, new_scales, size
from tenon.ops.quant import ScaleRule

_Quantizer = Callable[..., tuple[Tensor, Tensor | None]]
_FP4 = torch.float4_e2m1fn_x2
_ROUND_MODES: dict[int, ScaleRule] = {0: "round_down", 1: "round_up", 2: "even", 3: "ceil"}


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Write input / scale, saturated."""
    _per_tensor("static_per_tensor_quant", out, input, scale, static=True)


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Write the one scale that fits the whole input, and the codes."""
    _per_tensor("dynamic_per_tensor_quant", out, input, scale, static=False)


def _per_tensor(operator: str, out: Tensor, x: Tensor, scale: Tensor, static: bool) -> None:
    codes = typed(matrix(operator, "out", out))
    scheme = Scheme(codes.dtype, "tensor", static_scale=scale if static else None)
    quantize(matrix(operator, "input", x), scheme, out=Quantized(codes, scale))


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Write a scale for each row of the input, and the codes. Shorter rows than out's are groups of those."""
    operator = "dynamic_per_token_scaled_quant"
    x, group, width = matrix(operator, "input", input), 0, unpacked_width(out)
    if size(x, -1) in (32, 64, 128) and width > 0 and width % size(x, -1) == 0 and x.numel() % width == 0:
        group = x.shape[-1]
        x = x.reshape(x.numel() // width, width)
    if is_tiled(scales, group, shuffle_scale):
        only(operator, "num_rows (with shuffled e8m0 scales)", num_rows, None)
    _dynamic(operator, out, x, scales, group, shuffle_scale, num_rows, num_rows_factor)


def dynamic_per_group_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Write a scale for each group of a row, and the codes. A `uint8` out is fp4 here."""
    operator = "dynamic_per_group_scaled_quant"
    _check_group(operator, group_size)
    codes = out.view(_FP4) if out.dtype == torch.uint8 else out
    _dynamic(operator, codes, input, scales, group_size, shuffle_scale, num_rows, num_rows_factor)


def _check_group(operator: str, group_size: int) -> None:
    if group_size < 1:
        raise ValueError(f"{operator}: group_size is {group_size}, expected a power of two from 8 to 256")


def _dynamic(
    operator: str,
    out: Tensor,
    x: Tensor,
    scales: Tensor,
    group: int,
    shuffle: bool,
    num_rows: Tensor | None,
    factor: int,
) -> None:
    def run(scheme: Scheme, target: Quantized) -> None:
        quantize(matrix(operator, "x", x), scheme, live_rows=num_rows, live_rows_factor=factor, out=target)

    fill(operator, run, out, scales, group, shuffle, gaps=num_rows is not None)


def _codes_for(x: Tensor, dtype: torch.dtype, num_rows: Tensor | None) -> Tensor:
    width = size(x, -1) // (2 if dtype == _FP4 else 1)
    return new_result(x, (*x.shape[:-1], width), dtype, gaps=num_rows is not None)


def _scales_for(x: Tensor, groups: int, dtype: torch.dtype, num_rows: Tensor | None) -> Tensor:
    return new_scales(x, (*x.shape[:-1], groups), dtype, gaps=num_rows is not None)


def per_tensor_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantise with one scale [1], which is computed unless it is given."""
    only("per_tensor_quant_hip", "num_rows", num_rows, None)
    codes, static = _codes_for(x, quant_dtype, None), scale is not None
    if scale is None:
        scale = new_scales(x, (1,), torch.float32, gaps=False)
    _per_tensor("per_tensor_quant_hip", codes, x, scale, static)
    return codes, scale.view(1)


def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantise x [..., K] with scales [..., 1]."""
    only("per_token_quant_hip", "scale", scale, None)
    codes, scales = _codes_for(x, quant_dtype, num_rows), _scales_for(x, 1, torch.float32, num_rows)
    _dynamic("per_token_quant_hip", codes, x, scales, 0, False, num_rows, num_rows_factor)
    return codes, scales


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Quantise x [..., K] with scales [..., ceil(K / group_size)].

    With `transpose_scale` they are still contiguous, but hold the scale of row m, group g at g * rows + m.
    """
    operator = "per_group_quant_hip"
    only(operator, "scale", scale, None)
    _check_group(operator, group_size)
    codes = _codes_for(x, quant_dtype, num_rows)
    scales = _scales_for(x, (size(x, -1) + group_size - 1) // group_size, scale_type, num_rows)
    flat = matrix(operator, "the scale", scales)
    _dynamic(operator, codes, x, flat, group_size, transpose_scale, num_rows, num_rows_factor)
    return codes, scales


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = _FP4,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantise x [..., K] to MXFP4, with e8m0 scales [rows, K / 32] that are rounded up."""
    return _mxfp4(
        "per_1x32_f4_quant_hip", x, scale, quant_dtype, shuffle, "round_up", num_rows, num_rows_factor
    )


def per_1x32_mx_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = _FP4,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`per_1x32_f4_quant_hip`, or the same groups in fp8, whose scales are fp32 unless they are e8m0."""
    operator, e8m0 = "per_1x32_mx_quant_hip", torch.float8_e8m0fnu
    only(operator, "scale", scale, None)
    if quant_dtype == _FP4:
        only(operator, "scale_type for fp4", scale_type or e8m0, e8m0)
        return _mxfp4(operator, x, None, quant_dtype, shuffle, "round_up", num_rows, num_rows_factor)
    if scale_type != e8m0:
        only(operator, "shuffle for fp32 scales", shuffle, False)
    codes, scales = per_group_quant_hip(
        x, None, quant_dtype, 32, False, num_rows, num_rows_factor, scale_type or torch.float32
    )
    return codes, e8m0_shuffle(scales) if shuffle else scales


def per_1x32_f4_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = _FP4,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantise to MXFP4 by scale rule 0 (down), 1 (up), 2 (even) or 3 (ceil).

    `pack_dim=0` groups and packs a matrix along its columns, and transposes the scales to match.
    """
    operator = "per_1x32_f4_quant"
    if int(round_mode) not in _ROUND_MODES:
        raise ValueError(f"{operator}: round_mode is {round_mode!r}, expected 0 to 3")
    rule = _ROUND_MODES[int(round_mode)]
    if pack_dim == 0 and x.dim() == 2:
        codes, scales = _mxfp4(operator, x.T.contiguous(), scale, quant_dtype, shuffle, rule)
        return _transposed(codes), _transposed(scales)
    if pack_dim not in (-1, x.dim() - 1):
        raise ValueError(f"{operator}: pack_dim is {pack_dim}, expected -1, or 0 for a matrix")
    return _mxfp4(operator, x, scale, quant_dtype, shuffle, rule)


def _mxfp4(
    operator: str,
    x: Tensor,
    scale: Tensor | None,
    dtype: torch.dtype,
    shuffle: bool,
    rule: ScaleRule,
    num_rows: Tensor | None = None,
    factor: int = 1,
) -> tuple[Tensor, Tensor]:
    only(operator, "scale", scale, None)
    only(operator, "quant_dtype", dtype, _FP4)
    scheme = Scheme(_FP4, 32, rule)
    codes, scales = quantize(matrix(operator, "x", x), scheme, live_rows=num_rows, live_rows_factor=factor)
    return codes.view(*x.shape[:-1], codes.shape[1]), e8m0_shuffle(scales) if shuffle else scales


def _transposed(x: Tensor) -> Tensor:
    return x.view(torch.uint8).T.contiguous().view(x.dtype)


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantise x [..., K] of any strides, times `x_scale`, with scales [..., 1] that may be given."""
    operator = "pertoken_quant"
    _check_range(operator, quant_dtype, dtypeMax)
    if x_scale is not None:
        x = x.float() * _broadcast(operator, "x_scale", x_scale, x)
    if scale is None:
        codes, scale = per_token_quant_hip(x.contiguous(), None, quant_dtype)
    else:  # The native operator takes a given scale only for a whole tensor.
        scaled = (x.float() / _broadcast(operator, "scale", scale, x)).contiguous()
        codes, _ = per_tensor_quant_hip(scaled, x.new_ones(1, dtype=torch.float32), quant_dtype)
    return codes, scale.to(scale_dtype)


def per_tensor_quant(
    x: Tensor,
    scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`per_tensor_quant_hip` for an x of any strides, and a scale of any type."""
    _check_range("per_tensor_quant", quant_dtype, dtypeMax)
    codes, scale = per_tensor_quant_hip(x.contiguous(), as_type(scale, torch.float32), quant_dtype)
    return codes, scale.to(scale_dtype)


def _check_range(operator: str, dtype: torch.dtype, largest: float | None) -> None:
    if dtype not in (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise ValueError(f"{operator}: quant_dtype is {dtype}, expected int8 or an e4m3 type")
    if largest is not None:
        only(operator, "dtypeMax", largest, 127 if dtype == torch.int8 else torch.finfo(dtype).max)


def _broadcast(operator: str, name: str, factor: Tensor, x: Tensor) -> Tensor:
    pairs = zip(reversed(factor.shape), reversed(x.shape), strict=False)
    if factor.dim() > x.dim() or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(
            f"{operator}: {name} has shape {list(factor.shape)}, "
            f"expected one that broadcasts to x's {list(x.shape)}"
        )
    return factor.float()


def get_hip_quant(qType: QuantType) -> _Quantizer:
    """Return the quantiser of a type. For a type that has none, the result raises when it is called."""
    return _choose("get_hip_quant", qType, per_tensor_quant_hip, per_token_quant_hip, per_1x32_mx_quant_hip)


def get_torch_quant(qType: QuantType) -> _Quantizer:
    """`get_hip_quant` for the functions that AITER writes in PyTorch. Here they are native too."""
    return _choose("get_torch_quant", qType, per_tensor_quant, pertoken_quant, per_1x32_f4_quant)


def _choose(
    operator: str, kind: QuantType, tensor: _Quantizer, token: _Quantizer, mx: _Quantizer
) -> _Quantizer:
    def unquantized(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
        return x, None

    def absent(*args: object, **kwargs: object) -> tuple[Tensor, None]:
        raise NotImplementedError(f"{operator}: qType is {kind!r}, expected No to per_1x128")

    quantizers: dict[QuantType, _Quantizer] = {
        QuantType.No: unquantized,
        QuantType.per_Tensor: tensor,
        QuantType.per_Token: token,
        QuantType.per_1x32: mx,
        QuantType.per_1x128: per_group_quant_hip,
    }
    return quantizers.get(kind, absent)
