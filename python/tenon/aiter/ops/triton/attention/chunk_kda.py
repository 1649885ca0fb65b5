"""Kimi's delta attention at prefill."""

import torch
from torch import Tensor

from tenon import Decay, gated_delta_rule


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    cu_seqlens: Tensor,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_cache: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return (the output, the final states if they are asked for). The tensors of tokens are [1, T, H, ...].

    A `state_cache` is updated in place, and `initial_state` is not. Tenon finds its own chunks.
    """
    if state_cache is not None:
        state = state_cache
    elif initial_state is not None:
        state = initial_state.clone()
    else:
        state = q.new_zeros((len(cu_seqlens) - 1, *v.shape[2:], k.shape[3]), dtype=torch.float32)
    q, k, v, g, beta = (x.squeeze(0) for x in (q, k, v, g, beta))
    result = gated_delta_rule(
        q, k, v, g, beta, state, state_indices, cu_seqlens=cu_seqlens, has_state=has_initial_state,
        decay=Decay(A_log.flatten(), dt_bias.view(g.shape[1:]), lower_bound or 0.0), scale=scale,
        out=None if out is None else out.squeeze(0),
    )  # fmt: skip
    return result[None], state if output_final_state else None
