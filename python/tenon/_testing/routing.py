"""Builds calls of the router and the sort, and the choices of experts that the sort and the layer take."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon._testing.call import Call
from tenon._testing.judge import ROUNDOFF, Expectation, Near, Same, sum_roundoff
from tenon._testing.memory import BF16, FP32, int32, normal, placed, poisoned
from tenon.ops.routing import Sorted
from tenon.reference._routing import local_ids


def _too_close(keys: Tensor) -> Tensor:
    """Which rows have two keys that differ, but by so little that fp32 may put them in either order."""
    gaps = keys.sort().values.diff()
    return ((gaps > 0) & (gaps < 128 * ROUNDOFF * keys.abs().amax(1, keepdim=True).clamp(min=1))).any(1)


def _unclear(
    logits: Tensor,
    top_k: int,
    bias: Tensor,
    scoring: Any = "softmax",
    groups: int = 1,
    kept_groups: int = 1,
    shared: int = 0,
    **_options: Any,
) -> Tensor:
    """Which rows have more than one right choice of experts."""
    experts = logits.shape[1] - shared
    routed = logits[:, :experts]
    scores, order = reference.route(routed, experts, scoring=scoring)
    keys = scores.scatter(1, order.long(), scores) + bias.double()
    runs = keys.unflatten(1, (groups, -1)).topk(min(experts // groups, 2)).values.sum(2)
    last_runs = runs.sort(descending=True).values[:, kept_groups - 1 : kept_groups + 1]
    count = min(top_k + 1, experts // groups * kept_groups)
    _, ids = reference.route(
        routed, count, scoring=scoring, bias=bias, groups=groups, kept_groups=kept_groups
    )
    return _too_close(keys.gather(1, ids.long())) | _too_close(last_runs)


def _logits(shape: Sequence[int], dtype: torch.dtype, std: float, values: str) -> Tensor:
    """`values` is "normal", "ties" (a few whole numbers) or "wild" (ever more NaN and infinity by row)."""
    logits = torch.randn(shape) * std
    if values == "ties":
        logits = logits.round().clamp(-1, 1)
    if values == "wild":
        odd = torch.tensor([math.nan, -math.inf, math.inf])
        kinds = torch.randint(6, shape) % (torch.arange(shape[0]) % 3 + 1)[:, None]
        share = (torch.arange(shape[0]) // 3 / (shape[0] // 3 - 1))[:, None]
        logits = torch.where(torch.rand(shape) < share, odd[kinds], logits)
    return logits.to(dtype)


def _route_expectations(call: Call) -> Iterator[Expectation]:
    logits = call["logits"]
    weights, ids = reference.route(**call.without("weights", "ids", "source_rows"))
    # exp has a relative error that grows with its argument. A weight is a ratio of such terms and their sums.
    size = logits.double().nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    roundoff = sum_roundoff(logits.shape[1] - call.arguments.get("shared", 0)) + 4 * ROUNDOFF * size
    # Some kernels keep a score below fp32's normal range, and some make it 0 before the scale multiplies it.
    tiny = torch.finfo(FP32).tiny
    may_vanish = weights.abs() < tiny * abs(call.arguments.get("scale", 1.0))
    underflow = (weights.abs() * may_vanish).clamp(min=tiny)
    yield Near(call["weights"], weights, 2 * roundoff * weights.abs() + underflow)
    yield Same(call["ids"], ids)
    if call["source_rows"] is not None:
        yield Same(call["source_rows"], torch.arange(ids.numel()).int().view(ids.T.shape).T)


def route_call(
    tokens: int = 5,
    experts: int = 16,
    top_k: int = 4,
    dtype: torch.dtype = BF16,
    bias: torch.dtype | None = None,
    values: str = "normal",
    std: float = 2.0,
    source_rows: bool = False,
    padding: torch.dtype | None = None,
    pad: int = 0,
    offset: int = 0,
    **options: Any,
) -> Call:
    """`bias` and `padding` are types. Rows whose ids would depend on rounding are drawn again."""
    placement, shared = {"pad": pad, "offset": offset}, options.get("shared", 0)
    logits = _logits((tokens, experts + shared), dtype, std, values)
    if bias:
        b = torch.randint(-1, 2, (experts,)) / 8 if values == "ties" else torch.randn(experts) / 8
        options["bias"] = placed(b, bias, offset=offset)
        for _ in range(100):
            unclear = _unclear(logits, top_k, **options)
            if not unclear.any():
                break
            logits[unclear] = _logits(logits.shape, dtype, std, values)[unclear]
        assert not unclear.any()
    if padding:
        options["padding"] = (torch.arange(tokens) % 3 == 1).to(padding)

    return Call(
        tenon.route,
        *(placed(logits, dtype, **placement), top_k),
        weights=poisoned((tokens, top_k + shared), FP32, **placement),
        ids=poisoned((tokens, top_k), torch.int32, pad=2 * pad),
        source_rows=poisoned((tokens, top_k), torch.int32, **placement) if source_rows else None,
        **options,
    ).expect_later(_route_expectations)


def _ids(tokens: int, top_k: int, experts: int, routing: str | list[int]) -> Tensor:
    if routing == "repeated":
        return torch.randint(min(experts, 3), (tokens, top_k))
    if isinstance(routing, list):
        pairs = torch.repeat_interleave(torch.tensor(routing))
        return pairs[torch.randperm(len(pairs))].view(tokens, top_k)
    favour = torch.randperm(experts) < top_k - 1 if routing == "skewed" else 0
    return (torch.rand(tokens, experts) + favour).topk(top_k).indices


def make_choices(
    tokens: int,
    top_k: int,
    experts: int,
    routing: str | list[int] = "even",
    among: int | None = None,
    skips: bool = False,
    live: int | None = None,
    pad: int = 0,
) -> dict[str, Any]:
    """Return `weights`, `ids`, `expert_mask` and `live_tokens` by name. A skipped pair's weight is NaN.

    `routing` is "even", "skewed" (all tokens share all but one expert), "repeated" (a token names an expert
    more than once) or a list of each expert's pairs. A mask keeps `experts` `among` so many. With `skips`, a
    third of the ids are out of range, and all of the first token's.
    """
    ids = _ids(tokens, top_k, among or experts, routing)
    if skips:
        outside = torch.tensor([-1, among or experts, 2**31 - 1, -(2**31), -2, 2**16])
        skipped = torch.rand(ids.shape) < 1 / 3
        skipped[0] = True
        ids = torch.where(skipped, outside[torch.randint(len(outside), ids.shape)], ids)
    mask = placed(torch.randperm(among) < experts, torch.int32) if among else None
    live_tokens = None if live is None else int32([live])
    local = local_ids(ids, experts, mask, live_tokens)
    weights = normal(ids.shape, FP32, mean=1 / top_k, std=0.5 / top_k, pad=pad, offset=pad % 2)
    weights[len(local) :] = math.nan
    weights[: len(local)][local < 0] = math.nan
    ids = placed(ids, torch.int32, pad=2 * pad)
    return {"weights": weights, "ids": ids, "expert_mask": mask, "live_tokens": live_tokens}


def sort_call(tokens: int = 9, top_k: int = 2, experts: int = 6, block: int = 4, **choices: Any) -> Call:
    """The outputs are as short as they may be. See `make_choices` for the other settings."""
    inputs = make_choices(tokens, top_k, experts, **choices)
    inputs |= {"experts": choices.get("among") or experts, "block": block}
    length = tokens * top_k + min(inputs["experts"], tokens * top_k) * (block - 1)
    out = Sorted(
        *(poisoned((length,), torch.int32), poisoned((length,), FP32)),
        *(poisoned((length // block,), torch.int32), poisoned((2,), torch.int32)),
    )

    def expectations(_: Call) -> Iterator[Same]:
        for whole, value in zip(out, reference.sort_experts(**inputs), strict=True):
            yield Same(whole[: len(value)], value)

    return Call(tenon.sort_experts, **inputs, out=out).expect_later(expectations)
