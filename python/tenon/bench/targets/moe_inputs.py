"""The inputs of an expert layer, and the check of its result.

A model's weights are drawn once, as codes. Sets of inputs share them, and differ in x and in the experts that
they use. On a GPU a call reads several times the L2 cache's size, so the next finds no weights there.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Experts, reference
from tenon._testing.models import Model, Moe
from tenon.bench.check import Check, check_finite, check_noisy_rows, sample
from tenon.bench.draw import fp8_type, randn
from tenon.bench.target import Run, Work

Scheme = Literal["none", "block", "mxfp4", "mxfp4-plain"]
"""With "mxfp4" come Kimi-K3's SiTU, and AITER's shuffled weights and scales; "mxfp4-plain" has neither."""

SITU_BETA, SITU_LINEAR_BETA = 4.0, 25.0

_BYTES_PER_WEIGHT = {"none": 2, "block": 1 + 4 / 128**2, "mxfp4": 17 / 32, "mxfp4-plain": 17 / 32}
# PyTorch's layer rounds to bf16 seven times, for 0.5% in all. If every fp8 code of h were rounded afresh, a
# row would move by 3.7%. Losing one expert of 16 moves it by over 10%.
_NOISE = {"none": 0.01, "block": 0.04, "mxfp4": 0.01, "mxfp4-plain": 0.01}
_SKEW = 1.5
_FP4_RMS = 2.93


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

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        return [self._draw(device) for _ in range(count)]

    def _draw(self, device: torch.device) -> "Inputs":
        """No routing weight is so small that losing its expert would go unseen."""
        moe = self.model.moe
        ids = torch.randperm(moe.experts, dtype=torch.int32, device=device)[self.ids().to(device)]
        weights = torch.rand(ids.shape, device=device) + 1
        x, matrices = randn(device, self.tokens, moe.hidden), shared_matrices(moe, self.scheme, device)
        return Inputs(x, weights / weights.sum(-1, keepdim=True), ids, *matrices, self.scheme)


class Inputs(NamedTuple):
    """The positional arguments of `moe`, and the scheme that gives the others."""

    x: Tensor
    weights: Tensor
    ids: Tensor
    w1: Experts
    w2: Experts
    scheme: Scheme

    def apply(self, moe: Callable[..., Tensor]) -> Tensor:
        """Call Tenon's `moe` or the reference's."""
        if self.scheme != "mxfp4":
            return moe(*self[:5], scheme=self.scheme.removesuffix("-plain"))
        situ = {"activation": "situ", "beta": SITU_BETA, "linear_beta": SITU_LINEAR_BETA}
        return moe(*self[:5], scheme=self.scheme, layout="shuffled", shuffled_scales=True, **situ)

    def bind(self) -> Run:
        return functools.partial(self.apply, tenon.moe)

    def judge(self, thorough: bool) -> Check:
        """Check that a result is finite, and that a few tokens are right to a multiple of the noise."""
        x, weights, ids, w1, w2, scheme = self
        columns = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device).unsqueeze(0)
        expected = {}
        for t in sample(len(x)):
            alone = x[t : t + 1], weights[t : t + 1], columns, _select(w1, ids[t]), _select(w2, ids[t])
            expected[t] = Inputs(*alone, scheme).apply(reference.moe)

        def check(out: Tensor, slack: float) -> None:
            check_finite(out)
            for t, row in expected.items():
                check_noisy_rows(f"token {t}", out[t : t + 1], row, slack * _NOISE[scheme])

        return check


@functools.cache
def _routing(experts: int, top_k: int, tokens: int, skewed: bool) -> Tensor:
    """Uniform routing is drawn until it uses the expected number of experts, so that luck sets no time."""
    generator = torch.Generator().manual_seed(0)
    popularity = torch.arange(1.0, experts + 1) ** (-_SKEW if skewed else 0)
    expected = round(experts * (1 - (1 - top_k / experts) ** tokens))
    while True:
        ids = torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)
        if skewed or len(ids.unique()) == expected:
            return ids


@functools.lru_cache(maxsize=2)  # Tenon's, and those of a peer in another scheme.
def shared_matrices(moe: Moe, scheme: Scheme, device: torch.device) -> tuple[Experts, Experts]:
    """Return the model's w1 and w2."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        torch.manual_seed(1)  # The weights, and what is drawn next, do not depend on what ran before.
        return (
            draw_matrices(scheme, device, moe.experts, 2 * moe.inner, moe.hidden),
            draw_matrices(scheme, device, moe.experts, moe.hidden, moe.inner),
        )


def draw_matrices(scheme: Scheme, device: torch.device, count: int, n: int, k: int) -> Experts:
    """Draw `count` matrices [n, k] whose products are about as large as their inputs."""
    size = k**-0.5
    if scheme == "none":
        return Experts(torch.empty(count, n, k, dtype=torch.bfloat16, device=device).normal_(std=size))
    if scheme == "block":
        # Four binades around 1/2, with no NaN in either flavour.
        codes = _bytes(device, 0, 256, count, n, k).bitwise_and_(0xBF).bitwise_or_(0x20)
        scales = torch.empty(count, -(-n // 128), -(-k // 128), device=device)
        return Experts(codes.view(fp8_type(device)), scales.uniform_(size / 2, 2 * size))
    # Random bytes are as random when they are read as shuffled.
    exponent = 127 + round(math.log2(size / _FP4_RMS))
    sizes = (count * n, -(-k // 256) * 8) if scheme == "mxfp4" else (count, n, k // 32)
    scales = _bytes(device, exponent - 1, exponent + 2, *sizes)
    return Experts(_bytes(device, 0, 256, count, n, k // 2), scales)


def _bytes(device: torch.device, low: int, high: int, *sizes: int) -> Tensor:
    return torch.randint(low, high, sizes, dtype=torch.uint8, device=device)


def _select(experts: Experts, ids: Tensor) -> Experts:
    """An expert's scales are one run of rows, shuffled or not, when its N is a multiple of 32."""
    weight, scales, _ = experts
    if scales is not None:
        scales = scales.view(len(weight), -1)[ids].view(-1, *scales.shape[1:])
    return Experts(weight.view(torch.uint8)[ids].view(weight.dtype), scales)
