"""Qwen's gated delta rule at decode, with states of [V, K]."""

import torch
from torch import Tensor

from tenon import Decay, gated_delta_rule
from tenon.aiter._arguments import only
from tenon.aiter._convolution import Unconvolved

_OPERATOR = "fused_rearrange_sigmoid_gated_delta_rule"


def fused_rearrange_sigmoid_gated_delta_rule(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    qkv: Tensor | Unconvolved,
    key_dim: int,
    value_dim: int,
    head_k_dim: int,
    head_v_dim: int,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    core_attn_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (the output [1, T, H, V], `initial_state`), which it updates.

    `qkv` is [T, 2 * key_dim + value_dim], or the convolution's result. `core_attn_out` is a flat buffer.
    """
    only(_OPERATOR, "beta", beta, 1.0)
    only(_OPERATOR, "threshold", threshold, 20.0)
    only(_OPERATOR, "inplace_final_state", inplace_final_state, True)
    only(_OPERATOR, "is_kda", is_kda, False)
    if cu_seqlens is None:
        raise NotImplementedError(f"{_OPERATOR}: cu_seqlens is None, expected the sequences' starts")
    if initial_state is None or ssm_state_indices is None:
        name = "initial_state" if initial_state is None else "ssm_state_indices"
        raise ValueError(f"{_OPERATOR}: {name} is None, expected a tensor")
    if min(head_k_dim, head_v_dim) < 1 or key_dim % head_k_dim != 0 or value_dim % head_v_dim != 0:
        raise ValueError(
            f"{_OPERATOR}: key_dim and value_dim are {key_dim} and {value_dim}, "
            f"expected whole heads of {head_k_dim} and {head_v_dim}"
        )
    heads = [(key_dim // head_k_dim, head_k_dim)] * 2 + [(value_dim // head_v_dim, head_v_dim)]
    if isinstance(qkv, Unconvolved):
        _check_pair(qkv, heads, ssm_state_indices)
        q, k, v, conv = qkv.q, qkv.k, qkv.v, qkv.conv
    else:
        widths, conv = [key_dim, key_dim, value_dim], None
        if qkv.shape[1:] != (sum(widths),):
            raise ValueError(f"{_OPERATOR}: qkv has shape {list(qkv.shape)}, expected [T, {sum(widths)}]")
        q, k, v = (part.unflatten(1, shape) for part, shape in zip(qkv.split(widths, 1), heads, strict=True))
    out = None
    if core_attn_out is not None:
        if core_attn_out.dim() != 1 or len(core_attn_out) < v.numel():
            raise ValueError(
                f"{_OPERATOR}: core_attn_out has shape {list(core_attn_out.shape)}, "
                f"expected [{v.numel()} or more]"
            )
        out = core_attn_out[: v.numel()].view(v.shape)
    result = gated_delta_rule(
        q, k, v, a, b, initial_state, ssm_state_indices[: len(cu_seqlens) - 1].int(),
        cu_seqlens=cu_seqlens.int(), accepted=num_accepted_tokens, conv=conv, decay=Decay(A_log, dt_bias),
        scale=scale, l2_norm=use_qk_l2norm_in_kernel, out=out,
    )  # fmt: skip
    return result[None], initial_state


def _check_pair(first: Unconvolved, heads: list[tuple[int, int]], slots: Tensor) -> None:
    """The one launch has one set of heads, and one slot for both of a sequence's states."""
    given = [tuple(part.shape[1:]) for part in (first.q, first.k, first.v)]
    if given != heads:
        raise ValueError(
            f"{_OPERATOR}: the heads of q, k and v are {heads}, expected the convolution's {given}"
        )
    if torch.compiler.is_compiling():  # A traced tensor has no address.
        return
    if (slots.data_ptr(), slots.stride()) != (first.slots.data_ptr(), first.slots.stride()):
        raise NotImplementedError(
            f"{_OPERATOR}: ssm_state_indices is another tensor than conv_state_indices, "
            "expected the two to start at the same element"
        )
