"""The gated delta rule: the linear attention of Kimi (KDA) and Qwen (GDN)."""

from typing import NamedTuple

import torch
from torch import Tensor

from tenon.ops import _core
from tenon.ops._outputs import new_result
from tenon.ops.gate import GateFunction


class ShortConv(NamedTuple):
    """A causal convolution of the C channels [q | k | v], and then SiLU.

    `weight` is [C, 4]. `state` is [slots, 3, C], with any strides, and holds the last inputs, oldest first.
    Drafts of up to n tokens need 2 + n entries.
    """

    weight: Tensor
    state: Tensor


class Decay(NamedTuple):
    """Makes the log decay from `a`, with `a_log` [Hv] and a `dt_bias` that is shaped like a token of `a`.

    For x = a + dt_bias and A = exp(a_log) it is -A softplus(x), or `lower_bound` * sigmoid(A x) if that is
    negative.
    """

    a_log: Tensor
    dt_bias: Tensor
    lower_bound: float = 0.0


class GatedNorm(NamedTuple):
    """`gated_rms_norm` over each head of the output, with `gate` [T, Hv, V]."""

    gate: Tensor
    weight: Tensor | None = None
    eps: float = 1e-6
    function: GateFunction = "silu"


class Checkpoints(NamedTuple):
    """Also stores sequence i's states in slots[i], after offsets[i] tokens: a multiple of 32, or 0."""

    offsets: Tensor
    slots: Tensor


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    conv: ShortConv | None = None,
    decay: Decay | None = None,
    norm: GatedNorm | None = None,
    checkpoints: Checkpoints | None = None,
    scale: float | None = None,
    l2_norm: bool = True,
    sigmoid_beta: bool = True,
    beta_scale: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Return [T, Hv, V] for q and k [T, Hk, K] and v [T, Hv, V], and update `state` [slots, Hv, V, K].

    For each token, S *= exp(g); S += beta * (v - S k) k^T; and the output is scale * S q. g is `a`, [T, Hv]
    or [T, Hv, K], or what `decay` makes of it, and beta is beta_scale * sigmoid(b) for b [T, Hv].

    `slots` (int32) [B] names each sequence's states, and one of 0 or less is padding, which gets zeros.
    Without it, sequence i has state i. Where `has_state` (bool or uint8) [B] is false, the states start as
    zeros. For drafts `slots` is [B, n]: a sequence starts from column accepted - 1, and token t's state goes
    to column t.
    """
    if out is None:
        out = new_result(v, v.shape, v.dtype, gaps=cu_seqlens is not None)
    if has_state is not None and has_state.dtype == torch.bool:
        has_state = has_state.view(torch.uint8)
    conv_weight, conv_state = conv or (None, None)
    a_log, dt_bias, lower_bound = decay or (None, None, 0.0)
    gate, norm_weight, eps, function = norm or (None, None, 0.0, "silu")
    checkpoint_offsets, checkpoint_slots = checkpoints or (None, None)
    _core.gated_delta_rule(
        out=out, q=q, k=k, v=v, a=a, b=b, state=state, slots=slots, cu_seqlens=cu_seqlens,
        has_state=has_state, accepted=accepted, conv_weight=conv_weight, conv_state=conv_state, a_log=a_log,
        dt_bias=dt_bias, lower_bound=lower_bound, gate=gate, norm_weight=norm_weight, eps=eps,
        function=function, checkpoint_offsets=checkpoint_offsets, checkpoint_slots=checkpoint_slots,
        scale=scale, l2_norm=l2_norm, sigmoid_beta=sigmoid_beta, beta_scale=beta_scale,
    )  # fmt: skip
    return out
