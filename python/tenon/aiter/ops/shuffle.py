"""Shuffles of weights and of their e8m0 scales."""

from typing import TypeVar

import torch
from torch import Tensor

import tenon
from tenon.ops._copies import Order
from tenon.ops._layout import mark

_Scale = TypeVar("_Scale", Tensor, None)


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Return x [..., N, K] in pieces of `layout[0]` rows, with the attribute `is_shuffled` set.

    A piece is 16 bytes wide, or 32 elements with `use_int4`, or `layout[1]` elements with `is_guinterleave`;
    `gate_up` then also alternates pieces of the two halves of N. `pad_k_to` first pads K with zeros.
    """
    if pad_k_to < 0:
        raise ValueError(f"shuffle_weight: pad_k_to is {pad_k_to}, expected 0 or more")
    if x.dim() < 2:
        raise ValueError(f"shuffle_weight: x has shape {list(x.shape)}, expected [..., N, K]")
    dtype = x.dtype
    # As bytes, fp4 and e8m0 need no support from PyTorch's operators or Tenon's.
    x = (x.view(torch.uint8) if x.element_size() == 1 else x).contiguous()
    if pad_k_to:
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % pad_k_to))

    rows, columns = layout
    chunk_bytes = 16
    if is_guinterleave or use_int4:
        chunk_bytes = (columns if is_guinterleave else 32) * x.element_size()
    interleave = is_guinterleave and gate_up
    result = tenon.shuffle_weight(
        x.flatten(0, -3) if x.dim() > 3 else x,
        block_rows=rows,
        chunk_bytes=chunk_bytes,
        interleave_halves=interleave,
    )
    result = result.view(x.shape)
    if result.dtype != dtype:  # Even a view as the same type would drop autograd's history.
        result = result.view(dtype)
    mark(result, Order(rows, chunk_bytes, interleave))
    return result


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    """Shuffle packed fp4 expert weights [E, N, K/2] for 16-bit activations."""
    return shuffle_weight(src, (NLane, 16), is_guinterleave=True, gate_up=gate_up)


def shuffle_scale(
    src: _Scale, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> _Scale:
    """Return e8m0 scales [rows, columns] in tiles of 32 by 8. None and fp32 are returned as they are.

    Columns are padded to a multiple of 8, and without `is_guinterleave` rows to a multiple of 256. With it,
    `gate_up` first alternates blocks of 16 rows from the two halves of each expert.
    """
    if src is None or src.dtype == torch.float32:
        return src
    if src.dim() != 2:
        raise ValueError(f"shuffle_scale: src has shape {list(src.shape)}, expected [rows, columns]")
    rows, columns = src.shape
    plain = src.view(torch.uint8).contiguous().view(src.dtype) if src.element_size() == 1 else src
    if not is_guinterleave:
        padded = src.new_empty(((rows + 255) // 256 * 256, (columns + 7) // 8 * 8))
        return tenon.shuffle_scales(plain, out=padded)
    if experts_cnt is None or experts_cnt < 1 or rows % (32 * experts_cnt) != 0:
        raise ValueError(
            f"shuffle_scale: experts_cnt is {experts_cnt}, "
            f"expected a count that gives each expert a multiple of 32 of the {rows} rows"
        )
    return tenon.shuffle_scales(plain, interleaved_rows=rows // experts_cnt if gate_up else 0)


def shuffle_scale_a16w4(src: _Scale, experts_cnt: int, gate_up: bool) -> _Scale:
    """Shuffle the scales [E * N, K/32] that go with `shuffle_weight_a16w4`."""
    return shuffle_scale(src, experts_cnt, True, gate_up)


def pack_int8_to_packed_int4(x_shuf_i8: Tensor) -> Tensor:
    """Return values from -8 to 7 as flat int8 bytes. Of each eight, byte i has values i and then i + 4."""
    if x_shuf_i8.is_floating_point() or x_shuf_i8.numel() % 8:
        raise ValueError(
            f"pack_int8_to_packed_int4: x_shuf_i8 is {x_shuf_i8.dtype} {list(x_shuf_i8.shape)}, "
            "expected a multiple of 8 integers"
        )
    low, high = x_shuf_i8.to(torch.int8).reshape(-1, 2, 4).unbind(1)
    return (low & 15 | high << 4).flatten()


def shuffle_scale_for_int4(scale: Tensor, group_size: int = 32) -> Tensor:
    """Return bf16 scales [E, K/32, N] as [E, K/64, N, 2]. Other types keep their order."""
    if group_size != 32:
        raise ValueError(f"shuffle_scale_for_int4: group_size is {group_size}, expected 32")
    if scale.dtype != torch.bfloat16:
        return scale.contiguous()
    if scale.dim() != 3 or scale.shape[1] % 2:
        raise ValueError(
            f"shuffle_scale_for_int4: scale has shape {list(scale.shape)}, expected [E, G, N] with an even G"
        )
    return torch.unflatten(scale, 1, (-1, 2)).mT.contiguous()


def moe_shuffle_weight(
    src: Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    layout: tuple[int, int] = (16, 16),
) -> Tensor:
    """Return `shuffle_weight`, which is what experts get on gfx942 and gfx950."""
    return shuffle_weight(src, layout, is_guinterleave=is_guinterleave, gate_up=gate_up)


moe_shuffle_scale = shuffle_scale
