"""Weight shuffles."""

import torch
from torch import Tensor

import tenon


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
    x = (x.view(torch.uint8) if x.element_size() == 1 else x).detach().contiguous()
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
    result = result.view(x.shape).view(dtype)
    result.is_shuffled = True  # type: ignore[attr-defined]
    result._has_default_shuffle = (rows, chunk_bytes, interleave) == (16, 16, False)  # type: ignore[attr-defined]
    return result


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    """Shuffle packed fp4 expert weights [E, N, K/2] for 16-bit activations."""
    return shuffle_weight(src, (NLane, 16), is_guinterleave=True, gate_up=gate_up)
