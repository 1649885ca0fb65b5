"""The first of the two calls of Qwen's decode. Tenon convolves inside the delta rule, which is the second."""

import math

from torch import Tensor

from tenon import ShortConv
from tenon.aiter._arguments import none_of, only
from tenon.aiter._convolution import Unconvolved

_OPERATOR = "fused_reshape_causal_conv1d_update_single_token"


def fused_reshape_causal_conv1d_update_single_token(
    x: Tensor,
    num_actual_tokens: int,
    num_k_heads: int,
    num_v_heads: int,
    head_k_dim: int,
    head_v_dim: int,
    ba: Tensor,
    z_out: Tensor,
    core_attn_out: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    pad_slot_id: int = -1,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
    qkvz_layout: str = "interleaved",
) -> tuple[Unconvolved, Tensor, Tensor]:
    """Return (the `qkv` of `fused_rearrange_sigmoid_gated_delta_rule`, b, a), write z, and clear the output.

    x holds [q | k | v | z] and `ba` holds [b | a]: once if "flat", and for each key head if "interleaved".
    `conv_state` is [slots, C, entries], and the second call updates it.
    """
    none_of(
        _OPERATOR,
        bias=bias,
        num_accepted_tokens=num_accepted_tokens,
        query_start_loc=query_start_loc,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
    )
    only(_OPERATOR, "activation", "silu" if activation in (True, "swish") else activation, "silu")
    if pad_slot_id not in (-1, 0):
        only(_OPERATOR, "pad_slot_id", pad_slot_id, -1)
    if conv_state_indices is None:
        raise NotImplementedError(f"{_OPERATOR}: conv_state_indices is None, expected a slot for each token")
    if qkvz_layout not in ("flat", "interleaved"):
        raise ValueError(f"{_OPERATOR}: qkvz_layout is {qkvz_layout!r}, expected 'flat' or 'interleaved'")
    if num_k_heads < 1 or num_v_heads % num_k_heads != 0:
        raise ValueError(
            f"{_OPERATOR}: num_v_heads is {num_v_heads}, expected a multiple of num_k_heads, {num_k_heads}"
        )
    if conv_state.dim() != 3:
        raise ValueError(
            f"{_OPERATOR}: conv_state has shape {list(conv_state.shape)}, expected [slots, C, 3]"
        )
    tokens, keys, values = num_actual_tokens, num_k_heads * head_k_dim, num_v_heads * head_v_dim
    _check_rows("x", x, tokens, 2 * keys + 2 * values)
    _check_rows("ba", ba, tokens, 2 * num_v_heads)
    _check_rows("z_out", z_out, tokens, values)
    _check_rows("core_attn_out", core_attn_out, tokens, values)

    runs = num_k_heads if qkvz_layout == "interleaved" else 1
    q, k, v, z = _parts(x[:tokens], runs, [keys, keys, values, values])
    b, a = _parts(ba[:tokens], runs, [num_v_heads, num_v_heads])
    z_out[:tokens] = z.reshape(tokens, *z_out.shape[1:])
    z_out[tokens:] = 0
    core_attn_out.zero_()
    q, k = (each.reshape(tokens, num_k_heads, head_k_dim) for each in (q, k))
    v = v.reshape(tokens, num_v_heads, head_v_dim)
    return (
        Unconvolved(q, k, v, ShortConv(weight, conv_state.mT), conv_state_indices),
        b.flatten(1),
        a.flatten(1),
    )


def _check_rows(name: str, x: Tensor, tokens: int, width: int) -> None:
    if x.dim() < 2 or not 0 <= tokens <= len(x) or math.prod(x.shape[1:]) != width:
        raise ValueError(
            f"{_OPERATOR}: {name} has shape {list(x.shape)}, expected {tokens} or more rows of {width}"
        )


def _parts(x: Tensor, runs: int, widths: list[int]) -> list[Tensor]:
    """View rows that hold a share of each part `runs` times over, as one [tokens, runs, share] a part."""
    shares = [width // runs for width in widths]
    return list(x.reshape(len(x), runs, sum(shares)).split(shares, 2))
