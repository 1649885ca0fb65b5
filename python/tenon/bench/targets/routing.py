"""The choice of experts, as DeepSeek-V3 and Qwen3 make it. `row-grid` also has add + RMSNorm in place."""

import functools
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._testing.call import Call
from tenon._testing.judge import Same
from tenon._testing.memory import FP32
from tenon._testing.models import DEEPSEEK_V3, QWEN3_8B, QWEN3_30B, Moe
from tenon._testing.routing import route_call
from tenon.bench import peers
from tenon.bench._aiter import aiter
from tenon.bench.check import Check, check_rows, expected_of, require, sampled_rows
from tenon.bench.draw import allocating, log_uniform
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Setup, Target, Work, calling, compiled
from tenon.bench.targets.norm import Rows, eager_norm, vllm_norm

_MOE = DEEPSEEK_V3.moe
TOP_K, GROUPS, KEPT_GROUPS, SCALE = _MOE.top_k, _MOE.groups, _MOE.kept_groups, _MOE.scale
_VLLM_SIGMOID = 1

Choice = tuple[Tensor, Tensor]
"""Weights and ids, [tokens, k]."""


def grouped_rule(moe: Moe) -> dict[str, Any]:
    """Return DeepSeek-V3's options of `route`, but for the bias."""
    groups = {"groups": moe.groups, "kept_groups": moe.kept_groups}
    return {"scoring": "sigmoid", "renormalize": True, "scale": moe.scale} | groups


class Logits(NamedTuple):
    """If `grouped` they are routed as DeepSeek-V3's are, and otherwise by Qwen3's softmax."""

    tokens: int
    grouped: bool = True

    def __str__(self) -> str:
        return f"{self.tokens} tokens"

    @property
    def experts(self) -> int:
        return (DEEPSEEK_V3 if self.grouped else QWEN3_30B).moe.experts

    def work(self) -> Work:
        return Work(4 * (self.tokens + self.grouped) * self.experts, 8 * self.tokens * TOP_K)

    def build(self) -> Call:
        rule: dict[str, Any] = grouped_rule(_MOE) | {"bias": FP32} if self.grouped else {"renormalize": True}
        call = route_call(self.tokens, self.experts, TOP_K, FP32, std=1.0, **rule)
        return allocating(call, "weights", "ids", "source_rows")

    def judge(self, call: Call, thorough: bool) -> Check:
        rows = sampled_rows(self.tokens, thorough)
        expected = expected_of(call, logits=call["logits"][rows])
        return lambda got, _: check_choice((got[0][rows], got[1][rows]), expected)


def check_choice(got: Choice, expected: Choice) -> None:
    """Raise unless each token has the expected experts, in any order, with their weights."""
    (ids, order), (expected_ids, expected_order) = got[1].int().sort(), expected[1].int().sort()
    require("ids", Same(ids, expected_ids), ids)
    check_rows("weights", got[0].gather(-1, order), expected[0].gather(-1, expected_order))


def _vllm_grouped(logits: Tensor, bias: Tensor) -> Any:
    return peers.vllm_ops().grouped_topk(logits, GROUPS, KEPT_GROUPS, TOP_K, True, SCALE, bias, _VLLM_SIGMOID)


def _vllm_softmax(logits: Tensor) -> Choice:
    weights = logits.new_empty((len(logits), TOP_K))
    ids, source_rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    peers.vllm_ops().topk_softmax(weights, ids, source_rows, logits, renormalize=True)
    return weights, ids


def _eager_softmax(logits: Tensor) -> Choice:
    best, ids = logits.topk(TOP_K)
    return best.softmax(-1), ids


def _deepseek_formula(logits: Tensor, bias: Tensor) -> Choice:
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


def _label(shape: Logits | Rows) -> str:
    if isinstance(shape, Rows):
        return f"add + RMSNorm, {shape}"
    rule = "sigmoid top 8 in groups" if shape.grouped else "softmax top 8"
    return f"{rule}, {shape.tokens} x {shape.experts}"


def _cases(widths: list[int], tokens: list[int], peer: Peer) -> Cases:
    kinds: list[Logits | Rows] = [Logits(0), Logits(0, grouped=False)]
    kinds += [Rows(0, width, in_place=True) for width in widths]

    def draw_shape(random: Random) -> Logits | Rows:
        kind = random.choice(kinds)
        if isinstance(kind, Rows):
            kind = kind._replace(width=128 * random.randint(8, 64))
        return kind._replace(tokens=log_uniform(random, 8, max(tokens)))

    return Cases([kind._replace(tokens=count) for kind in kinds for count in tokens], draw_shape, [peer])


def _by_kind(norm: Any, grouped: Any, softmax: Any, call: Call) -> Run:
    """Bind whichever of the three functions does what the call does."""
    function = norm if "residual" in call.arguments else grouped if "bias" in call.arguments else softmax
    return calling(function)(call)


_VLLM = Peer(
    "vLLM's kernels", functools.partial(_by_kind, vllm_norm, _vllm_grouped, _vllm_softmax), peers.vllm_ops
)
_EAGER = Peer("PyTorch eager", functools.partial(_by_kind, eager_norm, _deepseek_formula, _eager_softmax))

TARGETS = [
    Target(
        "routing",
        "biased top 8 of 256, from the best 4 of 8 groups",
        gpu=Setup([Logits(8)], Peer("torch.compile", calling(compiled(_deepseek_formula)))),
        cpu=Setup([Logits(8)], _EAGER),
        floor=8,
        goal=14,
        aiter=Peer("AITER", calling(_aiter)),
    ),
]

GRIDS = [
    Grid(
        "row-grid",
        "routing and add + RMSNorm, tokens x width",
        gpu=_cases([QWEN3_30B.hidden, QWEN3_8B.hidden, DEEPSEEK_V3.hidden], [8, 32, 128, 512, 4096], _VLLM),
        cpu=_cases([1024], [8, 64], _EAGER),
        floor=Ratios(1.2, 0.97),
        goal=Ratios(1.4, 1.0),
        label=_label,
        in_place=True,
    )
]
