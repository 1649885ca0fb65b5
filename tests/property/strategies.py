"""Values from Hypothesis that favour the places where kernels go wrong, and shrink to the first or least."""

import functools
import math
import random

import hypothesis
from hypothesis import HealthCheck, Phase, strategies

from tenon._testing.memory import BF16, FP16, FP32

# Hypothesis draws wider ranges unevenly, and mixes in numbers from the source of whatever has been imported.
_BASE = 100
_MOST_ITEMS = 12

_ONE_EXAMPLE = hypothesis.settings(
    max_examples=1,
    phases=(Phase.generate, Phase.shrink),
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


@_ONE_EXAMPLE
@hypothesis.given(strategies.booleans(), strategies.data())
def _run(check, large, past_the_simplest, data):
    hypothesis.assume(past_the_simplest)
    check(Draw(data, large))


def given_one_draw(seed, check, large=False):
    """Call `check` on the `Draw` that this seed names. If it raises, Hypothesis looks for a smaller one.

    A run of many examples would begin with the simplest, and spend many on variations of one another. A call
    on a wave model is too slow for that, so each is a run of its own.
    """
    hypothesis.seed(seed)(_run)(check, large)


@functools.cache
def _digits(count):
    return strategies.integers(0, count - 1)


class Draw:
    """`large` draws reach many blocks, split sums and threads. Small ones suit a wave model."""

    def __init__(self, data, large):
        self._data, self.large = data, large
        self.halves, self.floats = (BF16, FP16), (BF16, FP16, FP32)
        self.number = 0  # Of its case
        self.story = []  # What was drawn, for the report of a failure

    def below(self, count):
        if count <= _BASE:
            return self._data.draw(_digits(count))
        value, span = 0, 1
        while span < 10 * count:
            value, span = value * _BASE + self.below(_BASE), span * _BASE
        return value * count // span

    def integer(self, low, high):
        return low + self.below(high - low + 1)

    def pick(self, *options):
        return options[self.below(len(options))]

    def chance(self, probability=0.5):
        return self.below(100) >= round(100 * (1 - probability))

    def sometimes(self, *options, otherwise=None):
        """One of the options, a quarter of the time."""
        return self.pick(*options) if self.chance(0.25) else otherwise

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items]

    def many(self, count, item):
        """`count` results of `item()`. A long list repeats its first few unevenly, so that it can shrink."""
        items = [item() for _ in range(min(count, _MOST_ITEMS))]
        return items + random.Random(count).choices(items, k=count - len(items))

    def limit(self, small, large):
        return large if self.large else small

    def size(self, high, step=1):
        """A multiple of `step` up to `high`: of any magnitude, or on or beside the edge of a tile."""
        high, kind = max(int(high), step), self.pick("even", "magnitude", "magnitude", "edge", "edge")
        size = int((high + 1) ** (self.below(1000) / 1000)) if kind == "magnitude" else self.integer(1, high)
        if kind == "edge":
            tile = self.pick(*[tile for tile in (1, 8, 16, 32, 64, 128, 256) if tile <= high][-4:])
            size = -(-size // tile) * tile + self.pick(0, 0, 0, -1, 1)
        return min(max(size // step, 1), high // step) * step

    def sizes(self, budget, *highs):
        """Sizes whose product is about `budget` at most. Any of them may take most of it."""
        result = [1] * len(highs)
        for axis in self.shuffled(range(len(highs))):
            result[axis] = self.size(min(highs[axis], budget / math.prod(result)))
        return result

    def lengths(self, count, total):
        """Ragged lengths, some of them 0, whose sum is about `total` at most."""
        lengths = self.many(count, lambda: 0 if self.chance(0.1) else self.size(total / count))
        if self.chance(0.3):
            lengths[self.below(count)] = self.size(total)
        return lengths

    def count(self, size):
        """`size`, or now and then none."""
        return 0 if self.chance(0.02) else size

    def half(self):
        return self.pick(*self.halves)

    def floating(self):
        return self.pick(*self.floats)

    def fp8(self):
        """A builder's setting for a tensor that may be fp8."""
        return self.pick(False, False, False, True, True, "other")

    def pad(self):
        return self.sometimes(1, 3, 8, 16, 48, otherwise=0)

    def placement(self):
        return {"pad": self.pad(), "offset": self.pick(1, 2, 4, 7, 8, 16) if self.chance(0.15) else 0}
