"""The inputs of an expert layer, and the check of its result.

A model's weights are drawn once. Sets of inputs share them, and differ in x and in the experts that
they use. On a GPU a call reads several times the L2 cache's size, so the next finds no weights there.
"""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon._testing.call import Call
from tenon._testing.memory import for_timing, normal
from tenon._testing.models import Model, Moe
from tenon._testing.moe import moe_call
from tenon.bench.check import Check, check_finite, check_noisy_rows, expected_of, sample
from tenon.bench.draw import allocating, own_fp8
from tenon.bench.target import Work

Scheme = Literal["none", "block", "mxfp4", "mxfp4-packed"]
"""With "mxfp4" come Kimi-K3's SiTU, and AITER's shuffled weights and scales; "mxfp4-packed" has neither."""

SITU: dict[str, Any] = {"activation": "situ", "beta": 4.0, "linear_beta": 25.0}

_BYTES_PER_WEIGHT = {"none": 2, "block": 1 + 4 / 128**2, "mxfp4": 17 / 32, "mxfp4-packed": 17 / 32}
# PyTorch's layer rounds to bf16 seven times, for 0.5% in all. If every fp8 code of h were rounded afresh, a
# row would move by 3.7%. Losing one expert of 16 moves it by over 10%.
_NOISE = {"none": 0.01, "block": 0.04, "mxfp4": 0.01}
_SKEW = 1.5


def expert_bytes(scheme: Scheme, hidden: int, inner: int) -> int:
    """Return the size of one expert's weights and scales, without the padding of shuffled scales."""
    return round(3 * hidden * inner * _BYTES_PER_WEIGHT[scheme])


class Routed(NamedTuple):
    """Tokens choose experts uniformly, or if `skewed` the nth most popular in proportion to n ** -1.5."""

    model: Model
    tokens: int
    scheme: Scheme = "none"
    skewed: bool = False

    def __str__(self) -> str:
        return f"{self.model.name}, {self.tokens}"

    def ids(self) -> Tensor:
        """Return the routing [tokens, k]. Each set of inputs renumbers its experts, so all do equal work."""
        return _routing(self.model.moe.experts, self.model.moe.top_k, self.tokens, self.skewed)

    def weight_bytes(self) -> int:
        """Return the size of the active experts' weights and scales."""
        return len(self.ids().unique()) * expert_bytes(
            self.scheme, self.model.moe.hidden, self.model.moe.inner
        )

    def work(self) -> Work:
        top_k, hidden, inner = self.model.moe[1:4]
        rows, pairs = 2 * self.tokens * hidden, self.tokens * top_k
        return Work(self.weight_bytes() + rows + 8 * pairs, rows, 6 * pairs * hidden * inner)

    def build(self) -> Call:
        """No routing weight is so small that losing its expert would go unseen."""
        moe, device = self.model.moe, torch.get_default_device()
        ids = torch.randperm(moe.experts, dtype=torch.int32)[self.ids().to(device)]
        x, weights = normal((self.tokens, moe.hidden)), torch.rand(ids.shape) + 1
        layer = shared_layer(moe, self.scheme, device)
        return layer.but(x=x, weights=weights / weights.sum(-1, keepdim=True), ids=ids)

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_tokens(call)


def judge_tokens(call: Call) -> Check:
    """Check that a result is finite, and that a few tokens are right to a multiple of the noise."""
    tokens = sample(len(call["x"]))
    expected = expected_of(call, **{name: call[name][tokens] for name in ("x", "weights", "ids")})

    def check(out: Tensor, slack: float) -> None:
        check_finite(out)
        for t, row in zip(tokens, expected, strict=True):
            check_noisy_rows(f"token {t}", out[t], row, slack * _NOISE[call.arguments.get("scheme", "none")])

    return check


@functools.cache
def _routing(experts: int, top_k: int, tokens: int, skewed: bool) -> Tensor:
    """Uniform routing is drawn until it uses the expected number of experts, so that luck sets no time."""
    generator = torch.Generator().manual_seed(0)
    popularity = torch.arange(1.0, experts + 1, device="cpu") ** (-_SKEW if skewed else 0)
    expected = round(experts * (1 - (1 - top_k / experts) ** tokens))
    while True:
        ids = torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)
        if skewed or len(ids.unique()) == expected:
            return ids


@functools.lru_cache(maxsize=2)  # Tenon's, and those of a peer in another scheme.
def shared_layer(moe: Moe, scheme: Scheme, device: torch.device) -> Call:
    """Return a call that uses each of the model's experts once, so that all of them are drawn."""
    options: dict[str, Any] = {"scheme": scheme.removesuffix("-packed"), "as_bytes": "mxfp4" in scheme}
    if scheme == "mxfp4":
        options |= SITU | {"shuffled": True, "shuffled_scales": True}
    sizes = moe.experts, moe.experts, 1, (moe.hidden, moe.inner)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), for_timing(device):
        torch.manual_seed(1)  # The weights, and what is drawn next, do not depend on what ran before.
        call = allocating(moe_call(own_fp8, *sizes, exact=False, routing=[1] * moe.experts, **options))
    if scheme != "mxfp4-packed":
        return call
    matrices = (
        tenon.pack_weight(call[name].weight, call[name].scales, format="mxfp4") for name in ("w1", "w2")
    )
    return Call(tenon.packed_moe, call["x"], call["weights"], call["ids"], *matrices)
