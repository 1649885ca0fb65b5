"""The gated delta rule, as its plain recurrence."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from tenon._limits import CHECKPOINT_ALIGNMENT
from tenon.ops.delta import Checkpoints, Decay, GatedNorm, ShortConv
from tenon.reference._gate import gated_rms_norm


def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs` [3 + T, C] start with the history."""
    return silu((inputs.unfold(0, 4, 1) * weight.double()).sum(-1))


def log_decay(a: Tensor, decay: Decay | None) -> Tensor:
    """Return g [T, Hv, K or 1]."""
    g = a.double() + (decay.dt_bias.double() if decay else 0)
    g = g if a.dim() == 3 else g[..., None]
    if decay is None:
        return g
    rate = decay.a_log.double().exp()[:, None]
    return (
        decay.lower_bound * (rate * g).sigmoid()
        if decay.lower_bound
        else -rate * g.logaddexp(g.new_zeros(()))
    )


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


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
) -> Tensor:
    """Return [T, Hv, V], and update `state` and `conv.state`, which may have any float type."""
    table = torch.arange(len(state)) if slots is None else slots
    drafts, rows = table.dim() == 2, (table if table.dim() == 2 else table[:, None]).tolist()
    live = range(0 if slots is None else 1, len(state))
    starts = (
        [i * len(q) // max(len(rows), 1) for i in range(len(rows) + 1)]
        if cu_seqlens is None
        else cu_seqlens.tolist()
    )
    inputs = torch.cat([x.flatten(1) for x in (q, k, v)], 1).double()
    widths = [math.prod(x.shape[1:]) for x in (q, k, v)]
    decays = log_decay(a, decay).exp()[:, :, None]
    betas = beta_scale * (b.double().sigmoid() if sigmoid_beta else b.double())[..., None]
    scale = q.shape[2] ** -0.5 if scale is None else scale

    out = inputs.new_full(v.shape, math.nan)
    for i, (first, end) in enumerate(itertools.pairwise(starts)):
        own, column = rows[i], 0 if accepted is None else int(accepted[i]) - 1
        if first == end or own[0] not in live or own[column] not in live:
            out[first:end] = 0
            continue
        resumes = has_state is None or bool(has_state[i])
        # Tokens done, and the slot that gets the state then
        stores = list(enumerate(own[: end - first], 1)) if drafts else [(end - first, own[0])]
        histories = [(end - first, own[0])]
        if checkpoints and (offset := int(checkpoints.offsets[i])) in range(
            CHECKPOINT_ALIGNMENT, end - first + 1, CHECKPOINT_ALIGNMENT
        ):
            stores = histories = [(offset, int(checkpoints.slots[i])), *stores]

        x = inputs[first:end]
        if conv:
            past = conv.state[own[0], column : column + 3].double() if resumes else x.new_zeros(3, x.shape[1])
            seen = torch.cat([past, x])
            x = _convolve(seen, conv.weight)
            for done, slot in histories:
                if slot in live:
                    kept = seen[1 if drafts else done : done + 3]
                    conv.state[slot, : len(kept)] = kept
        queries, keys, values = (
            part.unflatten(1, like.shape[1:])
            for part, like in zip(x.split(widths, 1), (q, k, v), strict=True)
        )
        queries, keys = (
            (_unit(y) if l2_norm else y).repeat_interleave(v.shape[1] // q.shape[1], 1)
            for y in (queries, keys)
        )

        s = state[own[column]].double() if resumes else x.new_zeros(state.shape[1:])
        for t, token in enumerate(range(first, end)):
            s = s * decays[token]
            u = betas[token] * (values[t] - (s @ keys[t, :, :, None])[..., 0])
            s = s.addcmul_(u[:, :, None], keys[t, :, None])
            out[token] = scale * (s @ queries[t, :, :, None])[..., 0]
            for done, slot in stores:
                if done == t + 1 and slot in live:
                    state[slot] = s
        if norm:
            out[first:end] = gated_rms_norm(
                out[first:end], norm.gate[first:end], norm.weight, norm.eps, function=norm.function
            )
    return out
