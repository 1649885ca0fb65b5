"""Rounds 16-bit weights to the nearest codes of a packed format, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenon.ops.packed import PackedWeight, WeightFormat, checked_group, pack_weight, stack_experts

_DEFAULT_GROUPS = {"int4": 128, "int8": 0, "fp8": 0}
_LARGEST_FP4 = 6.0


def _quotient(groups: Tensor, scales: Tensor) -> Tensor:
    """A group whose scale is 0 holds zeros."""
    return (groups / scales.float()[..., None]).nan_to_num(0.0, 0.0, 0.0)


def _integers(
    groups: Tensor, top: int, zero_points: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes from 0 to `top`, scales and zero points. Either range holds 0 exactly."""
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low if zero_points else 2 * high.maximum(-low)) / top).to(dtype)
    zeros = torch.full_like(low, (top + 1) // 2)
    if zero_points:
        zeros = _quotient(-low[..., None], scales)[..., 0].round().clamp(0, top)
    codes = (_quotient(groups, scales).round() + zeros[..., None]).clamp(0, top)
    return codes.to(torch.uint8), scales, zeros.to(torch.uint8)


def _e2m1(values: Tensor) -> Tensor:
    """The codes count in halves up to 2, in ones up to 4, and then in twos."""
    size = values.abs().clamp(max=_LARGEST_FP4)
    index = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    return (index + 8 * (values < 0)).to(torch.uint8)


def _round_matrix(
    weight: Tensor, format: WeightFormat, group: int, zero_points: bool, fp8: torch.dtype
) -> PackedWeight:
    k = weight.shape[1]
    groups = pad(weight.float(), (0, -k % (group or k))).unflatten(1, (-1, group or k))
    amax, scale_type = groups.abs().amax(2), weight.dtype if group else torch.float32
    zeros = row_scales = None
    if format in ("int4", "int8"):
        codes, scales, points = _integers(groups, 15 if format == "int4" else 255, zero_points, scale_type)
        zeros = points if zero_points else None
    elif format == "fp8":
        largest = torch.finfo(fp8).max
        scales = amax / largest
        codes = _quotient(groups, scales).clamp(-largest, largest).to(fp8).view(torch.uint8)
    elif format == "mxfp4":  # The rule "even"
        fraction, exponent = (amax / 4).frexp()
        powers = (exponent - 1.0 + (fraction >= 0.875)).clamp(-126, 127)
        scales = (powers + 127).masked_fill(~amax.isfinite(), 255).to(torch.uint8)
        codes = _e2m1(_quotient(groups, powers.exp2()))
    else:
        row_scales = amax.amax(1) / (_LARGEST_FP4 * 448)
        scales = _quotient(amax / _LARGEST_FP4, row_scales).clamp(max=448).to(torch.float8_e4m3fn)
        codes = _e2m1(_quotient(groups, scales.float() * row_scales[:, None]))
    codes = codes.flatten(1)[:, :k]
    if format.endswith("fp4"):
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    codes = codes.view(fp8) if format == "fp8" else codes
    return pack_weight(
        codes, scales, zeros, format=format, group=group, row_scales=row_scales, dtype=weight.dtype
    )


@torch.no_grad()
def quantize_weight(
    weight: Tensor,
    format: WeightFormat,
    *,
    group: int | None = None,
    zero_points: bool = False,
    fp8_type: torch.dtype = torch.float8_e4m3fn,
) -> PackedWeight:
    """Round a bf16 or fp16 weight [N, K] or [E, N, K] to the nearest codes, and pack it.

    `group` is 128 by default for int4, and the whole row for int8 and fp8. With `zero_points` an integer
    group's codes span its least and largest value, and otherwise twice its largest magnitude.
    """
    group = checked_group("quantize_weight", format, _DEFAULT_GROUPS.get(format) if group is None else group)
    if weight.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"quantize_weight: weight has type {weight.dtype}, expected bf16 or fp16")
    if weight.dim() not in (2, 3) or weight.numel() == 0 or (format.endswith("fp4") and weight.shape[-1] % 2):
        raise ValueError(
            f"quantize_weight: weight has shape {list(weight.shape)}, expected [N, K] or [E, N, K], "
            "not empty, and with an even K for fp4"
        )
    if zero_points and not format.startswith("int"):
        raise ValueError("quantize_weight: zero_points is set, expected it only for int4 or int8")
    if weight.dim() == 2:
        return _round_matrix(weight, format, group, zero_points, fp8_type)
    return stack_experts(
        len(weight), lambda e: _round_matrix(weight[e], format, group, zero_points, fp8_type)
    )
