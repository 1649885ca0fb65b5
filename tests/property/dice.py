"""Random choices that favour the places where kernels go wrong."""

import math
import random

from tenon._testing.memory import BF16, FP16, FP32


class Dice(random.Random):
    """`large` draws reach many blocks, split sums and threads. Small ones suit a wave model."""

    def __init__(self, seed, large=False):
        super().__init__(seed)
        self.large = large

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability=0.5):
        return self.random() < probability

    def sometimes(self, *options, otherwise=None):
        """One of the options, a quarter of the time."""
        return self.choice(options) if self.chance(0.25) else otherwise

    def limit(self, small, large):
        return large if self.large else small

    def size(self, high, step=1):
        """A multiple of `step` up to `high`: of any magnitude, or on or beside the edge of a tile."""
        high = max(int(high), step)
        kind, size = self.random(), int(math.exp(self.uniform(0, math.log(high + 1))))
        if kind < 0.6:
            size = self.randint(1, high)
        if kind < 0.4:
            tile = self.choice([tile for tile in (1, 8, 16, 32, 64, 128, 256) if tile <= high][-4:])
            size = -(-size // tile) * tile + self.pick(-1, 0, 0, 0, 1)
        return min(max(size // step, 1), high // step) * step

    def sizes(self, budget, *highs):
        """Sizes whose product is about `budget` at most. Any of them may take most of it."""
        result = [1] * len(highs)
        for axis in self.sample(range(len(highs)), len(highs)):
            result[axis] = self.size(min(highs[axis], budget / math.prod(result)))
        return result

    def lengths(self, count, total):
        """Ragged lengths, some of them 0, whose sum is about `total` at most."""
        lengths = [0 if self.chance(0.1) else self.size(total / count) for _ in range(count)]
        if self.chance(0.3):
            lengths[self.randrange(count)] = self.size(total)
        return lengths

    def count(self, size):
        """`size`, or now and then none."""
        return 0 if self.chance(0.02) else size

    def half(self):
        return self.pick(BF16, FP16)

    def floating(self):
        return self.pick(BF16, FP16, FP32)

    def fp8(self):
        """A builder's setting for a tensor that may be fp8."""
        return self.pick(False, False, False, True, True, "other")

    def pad(self):
        return self.sometimes(1, 3, 8, 16, 48, otherwise=0)

    def placement(self):
        return {"pad": self.pad(), "offset": self.pick(1, 2, 4, 7, 8, 16) if self.chance(0.15) else 0}


def round_up(size, step):
    return -(-size // step) * step
