"""Turns AITER's int4 experts into packed weights.

Both keep 16 rows by 32 columns in 256 bytes, but in different orders. Nothing may be kept between calls,
since a weight can be overwritten unseen, so this runs in each.
"""

import torch
from torch import Tensor

from tenon import PackedWeight
from tenon.ops.packed import STRIP_ROWS

GROUP = 32


def int4_experts(name: str, weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> PackedWeight:
    """`weight` [E, N, K/2] is from `pack_int8_to_packed_int4`, and `scales` from `shuffle_scale_for_int4`."""
    if weight.dim() != 3 or weight.shape[1] % STRIP_ROWS or 2 * weight.shape[2] % GROUP:
        raise ValueError(
            f"fused_moe: {name} has shape {list(weight.shape)}, expected [E, N, K/2] for int4, "
            f"with N a multiple of {STRIP_ROWS} and K of {GROUP}"
        )
    experts, n, k = *weight.shape[:2], 2 * weight.shape[2]
    strips, groups = n // STRIP_ROWS, k // GROUP
    paired = scales is not None and scales.dtype == torch.bfloat16
    if scales is None or scales.numel() != experts * groups * n or groups % (1 + paired):
        came = "is None" if scales is None else f"has shape {list(scales.shape)}"
        expected = f"bf16 [{experts}, {groups / 2:g}, {n}, 2] or fp32 [{experts}, {groups}, {n}]"
        raise ValueError(f"fused_moe: {name}_scale {came}, expected {expected}")
    scales = scales.reshape(experts, -1, strips, STRIP_ROWS, 1 + paired).permute(0, 2, 1, 4, 3)
    scales = scales.to(dtype).reshape(experts, strips, groups, STRIP_ROWS).contiguous()

    # With the bits abcde for a column, AITER's bytes are [a, row, b, de] and its nibbles c. Tenon's are
    # [row, cd, e, a] and b. Its codes are unsigned.
    data = (weight.view(torch.uint8) ^ 0x88).view(-1, 2, STRIP_ROWS, 2, 4).permute(3, 0, 2, 4, 1)
    low, high = data.unbind()
    codes = torch.stack([low & 15 | high << 4, low >> 4 | high & 0xF0], 2)
    return PackedWeight(codes.reshape(experts, strips, groups, -1), scales, None, None, "int4", GROUP, n, k)
