"""MLA's cached rows as the keys and values of a prefill."""

import torch
from torch import Tensor

from tenon import linear
from tenon.aiter._arguments import only
from tenon.aiter._fp8 import typed
from tenon.aiter._products import layout
from tenon.ops._outputs import size


def gather_kv_b_proj(
    k_buffer: Tensor,
    k_scale: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_prefix_sum_context_lens: Tensor,
    kv_proj_weight: Tensor,
    kv_proj_scale: Tensor | None,
    k_prefix: Tensor,
    v_prefix: Tensor,
    weight_preshuffle: bool = False,
    shuffled_kv_cache: bool = False,
) -> None:
    """Write k [T, H, P + R] and v [T, H, Dv] for the listed pages of a cache [blocks, page, L + R]."""
    operator = "gather_kv_b_proj"
    only(operator, "kv_proj_scale", kv_proj_scale, None)
    only(operator, "shuffled_kv_cache", shuffled_kv_cache, False)
    tokens, heads, latent = size(k_prefix, 0), size(k_prefix, 1), size(kv_proj_weight, 1)
    own = size(k_prefix, 2) - (size(k_buffer, 2) - latent)
    width = own + size(v_prefix, 2)
    if v_prefix.shape[:-1] != (tokens, heads) or size(kv_proj_weight, 0) != heads * width or own < 0:
        raise ValueError(
            f"{operator}: k_prefix has shape {list(k_prefix.shape)}, v_prefix {list(v_prefix.shape)} and "
            f"kv_proj_weight {list(kv_proj_weight.shape)}, "
            "expected [T, H, P + R], [T, H, Dv] and [H * (P + Dv), L]"
        )
    starts, page = kv_prefix_sum_context_lens, size(k_buffer, 1)
    token = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
    sequence = torch.searchsorted(starts[1:], token, right=True)
    position = token - starts[sequence]
    rows = typed(k_buffer)[kv_indices[kv_indptr[sequence] + position // page], position % page]
    if rows.element_size() == 1 and k_scale is not None:
        rows = rows.float() * k_scale
    rows = rows.to(kv_proj_weight.dtype)

    order = layout(operator, "kv_proj_weight", kv_proj_weight, weight_preshuffle)
    projected = linear(rows[:, :latent], kv_proj_weight, layout=order).view(tokens, heads, width)
    k_prefix[..., :own], k_prefix[..., own:] = projected[..., :own], rows[:, None, latent:]
    v_prefix.copy_(projected[..., own:])
