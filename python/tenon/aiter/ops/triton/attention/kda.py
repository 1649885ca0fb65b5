"""Kimi's delta attention at decode. `conv_state` is [slots, C, entries], and `conv_weight` [3, 4, C / 3]."""

from torch import Tensor

from tenon import Decay, GatedNorm, ShortConv, gated_delta_rule
from tenon.aiter._arguments import only


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    ssm_state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = True,
    pad_slot_guard: bool = True,
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    out_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (the output, `initial_state`), which it updates. The tensors of tokens are [1, T, H, ...]."""
    only("fused_recurrent_kda", "pad_slot_guard", pad_slot_guard, True)
    conv = None
    if conv_state is not None and conv_weight is not None:
        conv = ShortConv(conv_weight.mT.reshape(-1, conv_weight.shape[1]), conv_state.mT)
    q, k, v, g, beta = (x.squeeze(0) for x in (q, k, v, g, beta))
    result = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        ssm_state_indices,
        cu_seqlens=cu_seqlens,
        accepted=num_accepted_tokens,
        conv=conv,
        decay=Decay(A_log.flatten(), dt_bias.view(g.shape[1:]), lower_bound or 0.0)
        if use_gate_in_kernel
        else None,
        norm=None if out_gate is None else GatedNorm(out_gate.squeeze(0), norm_weight, norm_eps, "sigmoid"),
        l2_norm=use_qk_l2norm_in_kernel,
        sigmoid_beta=use_beta_sigmoid_in_kernel,
        out=None if out is None else out.squeeze(0),
    )
    return result[None], initial_state


fused_recurrent_kda.supports_unaligned_state_stride = True  # type: ignore[attr-defined]


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    ssm_state_indices: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    out_gate: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    out: Tensor,
) -> None:
    """One token for each slot. `mixed_qkv` is [T, 3 * H * 128], and the others have no leading 1."""
    q, k, v = mixed_qkv[None].unflatten(2, (3, *g.shape[1:])).unbind(2)
    fused_recurrent_kda(
        q, k, v, g[None], beta[None], A_log, dt_bias, lower_bound, initial_state, ssm_state_indices,
        conv_state=conv_state, conv_weight=conv_weight, out_gate=out_gate[None], norm_weight=norm_weight,
        norm_eps=norm_eps, out=out[None],
    )  # fmt: skip
