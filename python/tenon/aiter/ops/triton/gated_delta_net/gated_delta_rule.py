"""The gated delta rule for a finished log decay and beta, with states of [V, K]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tenon import gated_delta_rule
from tenon.aiter._arguments import only


def chunk_gated_delta_rule_opt_vk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    use_chunk_hip: bool = False,
    use_chunk_flydsl: bool = False,
    use_prepare_flydsl: bool = False,
    state_dtype: torch.dtype | None = None,
    use_exp2: bool = True,
    num_decodes: int = 0,
    num_decode_tokens: int = 0,
    seq_lens_cpu: Sequence[int] | None = None,
    prefill_metadata: object = None,
    initial_state_indices: Tensor | None = None,
    inplace_final_state: bool | None = None,
    snapshot_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return (the output, the final states if they are asked for). The tensors of tokens are [B, T, H, ...].

    `cu_seqlens` may start with `num_decodes` sequences whose tokens have been cut from the tensors.
    """
    operator = "chunk_gated_delta_rule_opt_vk"
    only(operator, "initial_state_indices", initial_state_indices, None)
    only(operator, "inplace_final_state", bool(inplace_final_state), False)
    if g is None or beta is None:
        raise ValueError(f"{operator}: {'g' if g is None else 'beta'} is None, expected [B, T, H]")
    if v.dim() != 4 or (cu_seqlens is not None and len(v) != 1):
        raise ValueError(
            f"{operator}: v has shape {list(v.shape)}, expected [B, T, H, V], and B = 1 with cu_seqlens"
        )
    if o is not None and (o.shape != v.shape or (len(o) > 1 and not o.is_contiguous())):
        raise ValueError(
            f"{operator}: o has shape {list(o.shape)} and strides {list(o.stride())}, "
            f"expected a contiguous {list(v.shape)}"
        )
    if cu_seqlens is not None:
        cu_seqlens = (cu_seqlens[num_decodes:] - num_decode_tokens if num_decodes else cu_seqlens).int()
    shape = len(v) if cu_seqlens is None else len(cu_seqlens) - 1, *v.shape[2:], k.shape[-1]
    dtype = state_dtype or torch.float32
    if initial_state is not None and initial_state.shape != shape:
        raise ValueError(
            f"{operator}: initial_state has shape {list(initial_state.shape)}, expected {list(shape)}"
        )
    state = v.new_zeros(shape, dtype=dtype) if initial_state is None else initial_state.to(dtype, copy=True)
    q, k, values, g, beta = (x.flatten(0, 1) for x in (q, k, v, g, beta))
    result = gated_delta_rule(
        q, k, values, g, beta, state, cu_seqlens=cu_seqlens, scale=scale, l2_norm=use_qk_l2norm_in_kernel,
        sigmoid_beta=False, out=None if o is None else o.flatten(0, 1),
    )  # fmt: skip
    return result.view(v.shape), state if output_final_state else None
