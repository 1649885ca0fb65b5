"""Finds the options with which Tenon's reference gives the numbers that one of a model's layers gave.

Attributes only suggest what to try. Each function returns None if nothing that Tenon offers fits.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from tenon import Decay, ShortConv, reference
from tenon._check.layers import Attention, Delta, Norm, Rope, Routing, Style
from tenon.ops.gate import GateFunction

_STYLES: tuple[Style, ...] = "neox", "gptj"
_SAMPLE = 512  # So many elements tell activations apart.


def _close(got: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    if got.shape != expected.shape:
        return False
    return bool(torch.allclose(got.double(), expected.double(), rtol=tolerance, atol=tolerance))


def _numbers(owners: Iterable[Any], *names: str) -> list[Any]:
    """Return the positive numbers that the modules, or else their configs, have under these names."""
    owners = [*owners, *(getattr(owner, "config", None) for owner in owners)]
    values = (vars(owner).get(name) for owner in owners if owner is not None for name in names)
    return list(dict.fromkeys(x for x in values if type(x) in (int, float) and 0 < x < torch.inf))


def norm(module: Any, x: Tensor, out: Tensor) -> Norm | None:
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    weight, bias = (each if isinstance(each, Tensor) else None for each in (weight, bias))
    if x.shape != out.shape or any(y is not None and y.shape != x.shape[-1:] for y in (weight, bias)):
        return None
    eps = (*_numbers([module], "variance_epsilon", "eps", "epsilon"), 1e-5)[0]
    x, out = (each.reshape(-1, x.shape[-1])[:2] for each in (x, out))
    for offset in (0.0,) if weight is None else (0.0, 1.0):
        if _close(out, reference.rms_norm(x, weight, eps, weight_offset=offset)):
            return Norm(x.shape[1], eps, weight_offset=offset)
        if _close(out, reference.layer_norm(x, None if weight is None else weight + offset, bias, eps)):
            return Norm(x.shape[1], eps, centred=True)
    return None


def halves(row: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each way in which one row may hold gate and up."""
    first, second = row.chunk(2)
    return [(first, second), (second, first), (row[::2], row[1::2])]


def activation(
    owners: list[Any], pairs: Iterable[tuple[Tensor, Tensor]], out: Tensor
) -> dict[str, Any] | None:
    """`out` is a row that was made of one of these pairs of gate and up."""
    for gate, up in pairs:
        gate_up = torch.cat([gate[:_SAMPLE], up[:_SAMPLE]])
        size = (1 + gate[:_SAMPLE].abs()) * (1 + up[:_SAMPLE].abs())
        for options in _activations(owners):
            if _close(out[:_SAMPLE] / size, reference.gated_activation(gate_up, **options) / size, 1e-5):
                return options
    return None


def _activations(owners: list[Any]) -> Iterator[dict[str, Any]]:
    for limit in (0, *_numbers(owners, "limit", "swiglu_limit")):
        for name in ("silu", "gelu_tanh", "gelu", "swiglu"):
            yield {"activation": name} | ({"limit": float(limit)} if limit else {})
    for beta in _numbers(owners, "activation_situ_beta"):
        linear_beta = (*_numbers(owners, "activation_situ_linear_beta"), 0)[0]
        yield {"activation": "situ", "beta": float(beta), "linear_beta": float(linear_beta)}


def routing(owners: list[Any], logits: Tensor, weights: Tensor, ids: Tensor) -> tuple[Routing, Any] | None:
    """Also return the bias that the choice was made with, or None."""
    experts, top_k = logits.shape[1], ids.shape[1]
    vectors = (x for owner in owners for x in (*owner.parameters(False), *owner.buffers(False)))
    biases = [None, *(x for x in vectors if x.numel() == experts and not x.is_meta and x.is_floating_point())]
    ids, order = ids.long().sort()
    weights = weights.gather(1, order)
    choices = itertools.product(
        _groupings(owners, experts, top_k), ("softmax", "sigmoid"), biases, (False, True)
    )
    for grouping, scoring, bias, renormalize in choices:
        rule: dict[str, Any] = {"scoring": scoring, "renormalize": renormalize, **grouping}
        expected, chosen = reference.route(
            logits, top_k, bias=None if bias is None else bias.flatten(), **rule
        )
        chosen, order = chosen.long().sort()
        scale = float(f"{weights.sum() / expected.sum():.5g}")
        if torch.equal(chosen, ids) and scale > 0 and _close(weights / scale, expected.gather(1, order)):
            return Routing(experts, top_k, rule | {"scale": scale}, bias is not None), bias
    return None


def _groupings(owners: list[Any], experts: int, top_k: int) -> Iterator[dict[str, int]]:
    for groups in _numbers(owners, "num_group", "n_group", "num_expert_group"):
        for kept in _numbers(owners, "topk_group"):
            if experts % groups == 0 and kept <= groups and top_k <= experts // groups * kept:
                yield {"groups": groups, "kept_groups": kept}
    yield {}


class DeltaInputs(NamedTuple):
    """The projections of one token, or of each."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    gate: Tensor


def delta(inputs: DeltaInputs, conv: Any, gates: Any, norm: Any, out: Tensor) -> Delta | None:
    """`out` [T, Hv, V] is what the modules made of the inputs. `gates` has the decay's parameters."""
    q, k, v, a, b, gate = (x.expand(len(out), *x.shape[1:]) for x in inputs)
    a_log, dt_bias = getattr(gates, "A_log", None), getattr(gates, "dt_bias", None)
    if a_log is None or dt_bias is None or conv.bias is not None or conv.kernel_size != (4,):
        return None
    (key_heads, key_size), (heads, size) = q.shape[1:], v.shape[1:]
    eps = (*_numbers([norm], "variance_epsilon", "eps"), 1e-6)[0]
    bound = next((x for name, x in vars(gates).items() if name.endswith("lower_bound") and x), 0.0)
    decay = Decay(a_log.flatten(), dt_bias.view(a.shape[1:]), bound)
    past = ShortConv(conv.weight[:, 0], torch.zeros(1, 3, len(conv.weight)))
    mixed = reference.gated_delta_rule(
        q, k, v, a, b, torch.zeros(1, heads, size, key_size), conv=past, decay=decay
    )
    for function in get_args(GateFunction):
        expected = reference.gated_rms_norm(mixed, gate, norm.weight, eps, function=function)
        if _close(out / (1 + gate.abs()), expected / (1 + gate.abs()), 2e-3):
            kind = "gdn" if a.dim() == 2 else "bounded" if bound else "kda"
            return Delta(key_heads, heads, key_size, size, kind, function)
    return None


def is_gated(out: Tensor, x: Tensor, gate: Tensor) -> bool:
    return _close(out, reference.output_gate(x, gate).flatten())


def varies(x: Tensor) -> bool:
    """Say whether heads [H, T, D] differ from one position to the next."""
    return not _close(x, x[:, :1].expand_as(x), 1e-6)


def rope(x: Tensor, widths: Iterable[int]) -> Rope | None:
    """x [H, T, D] was the same at every position before it was turned. Tables of these `widths` exist."""
    size, first = x.shape[2], x[:, :1].expand_as(x)
    moved = (x != first).any(0).any(0).nonzero().flatten().tolist()
    spans = (width + width % 2 for width in (moved[-1] + 1, size - moved[0]))
    for width, tail, style in itertools.product([*sorted(widths), *spans, size], (False, True), _STYLES):
        start = size - width if tail else 0
        if width <= size and start <= moved[0] and moved[-1] < start + width:
            now, before = (_pairs(y[..., start : start + width], style) for y in (x, first))
            turns = now / before
            if _close(torch.view_as_real(turns), torch.view_as_real(turns[:1].sgn().expand_as(turns)), 1e-3):
                return Rope(style, width, tail)
    return None


def _pairs(x: Tensor, style: Style) -> Tensor:
    return torch.complex(*(x.chunk(2, -1) if style == "neox" else (x[..., ::2], x[..., 1::2])))


def is_multiple(x: Tensor, other: Tensor) -> bool:
    return _close(x / x.norm(), other / other.norm())


def extent(mask_function: Callable[..., Tensor], local_size: int | None) -> tuple[bool, int] | None:
    """Return whether a mask is causal, and its window. A chunk is a sequence of its own, and no window."""
    size = local_size or 0
    query, zero = 2 * size + size // 2, torch.zeros((), dtype=torch.int64)
    keys = torch.tensor([0, query - size, query - size + 1, 2 * size - 1, 2 * size, query, query + 1]).clamp(
        0
    )
    seen = mask_function(zero, zero, torch.tensor(query), keys).expand_as(keys)
    if seen.all():
        return False, 0
    for first, window in ((0, 0), (query - size + 1, size), (2 * size, 0)):
        if torch.equal(seen, (keys >= first) & (keys <= query)):
            return True, window
    return None


def attends_as(layer: Attention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor) -> bool:
    """Say whether `out` [T, H, Dv] is this layer's attention of q, k and v [H, T, D]."""
    bounds = torch.tensor([0, q.shape[1]], dtype=torch.int32)
    options: dict[str, Any] = {"causal": layer.causal, "window": (layer.window - 1, -1), "sinks": sinks}
    inputs = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), bounds, bounds
    return _close(
        out, reference.varlen_attention(*inputs, scale=layer.scale, soft_cap=layer.soft_cap, **options)
    )
