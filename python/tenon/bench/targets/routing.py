"""DeepSeek-V3's choice of experts: biased sigmoid scores, in groups."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import reference
from tenon.bench._aiter import aiter
from tenon.bench.check import WrongResultError, check_rows
from tenon.bench.target import Call, Peer, Setup, Target, Work, compiled

EXPERTS, TOP_K, GROUPS, KEPT_GROUPS, SCALE = 256, 8, 8, 4, 2.5

Choice = tuple[Tensor, Tensor]
"""Weights and ids, [tokens, k]."""


class Logits(NamedTuple):
    tokens: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens"

    def work(self) -> Work:
        return Work(4 * (self.tokens + 1) * EXPERTS, 8 * self.tokens * TOP_K)


def check_choice(got: Choice, expected: Choice) -> None:
    """Raise unless each token has the expected experts, in any order, with their weights."""
    (ids, order), (expected_ids, expected_order) = got[1].sort(), expected[1].to(got[1].device).sort()
    if rows := int((ids != expected_ids).any(-1).sum()):
        raise WrongResultError(f"ids is wrong in {rows} of {len(ids)} rows")
    check_rows("weights", got[0].gather(-1, order), expected[0].to(ids.device).gather(-1, expected_order))


def route_deepseek(route: Callable[..., Choice], logits: Tensor, bias: Tensor) -> Choice:
    return route(
        *(logits, TOP_K),
        scoring="sigmoid",
        bias=bias,
        renormalize=True,
        scale=SCALE,
        groups=GROUPS,
        kept_groups=KEPT_GROUPS,
    )


def _draw(operator: Callable[[Tensor, Tensor], Choice], shape: Logits, device: torch.device) -> Call:
    logits = torch.randn(shape.tokens, EXPERTS, device=device)
    bias = 0.1 * torch.randn(EXPERTS, device=device)
    return Call(
        lambda: operator(logits, bias),
        lambda got: check_choice(got, route_deepseek(reference.route, logits, bias)),
    )


def deepseek_formula(logits: Tensor, bias: Tensor) -> Choice:
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(-1, (GROUPS, -1))
    merits = biased.topk(2, sorted=False).values.sum(-1)
    kept = merits.topk(KEPT_GROUPS, sorted=False).indices
    penalties = torch.full_like(merits, -torch.inf).scatter(-1, kept, 0.0)
    ids = (biased + penalties.unsqueeze(-1)).flatten(1).topk(TOP_K, sorted=False).indices
    weights = scores.gather(-1, ids)
    return weights * (SCALE / weights.sum(-1, keepdim=True)), ids.int()


def _aiter(logits: Tensor, bias: Tensor) -> Choice:
    weights, ids = (logits.new_empty((len(logits), TOP_K), dtype=t) for t in (torch.float32, torch.int32))
    aiter().biased_grouped_topk(logits, bias, weights, ids, GROUPS, KEPT_GROUPS, True, SCALE)
    return weights, ids


TARGETS = [
    Target(
        "routing",
        "biased top 8 of 256, from the best 4 of 8 groups",
        functools.partial(_draw, functools.partial(route_deepseek, tenon.route)),
        gpu=Setup([Logits(8)], Peer("torch.compile", functools.partial(_draw, compiled(deepseek_formula)))),
        cpu=Setup([Logits(8)], Peer("PyTorch eager", functools.partial(_draw, deepseek_formula))),
        floor=8,
        goal=14,
        aiter=functools.partial(_draw, _aiter),
    ),
]
