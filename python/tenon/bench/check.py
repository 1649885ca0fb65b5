"""Judges a result before it is timed: which rows, and with what slack.

The tests' slack accounts for Tenon's own rounding. Here peers must pass too, however they round.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._testing.judge import Expectation, Near, rms

# Rounding to bf16 costs up to 0.4%, and attention and the peers round more than once.
TOLERANCE = 0.02
_SAMPLED_ROWS = 24

Check = Callable[[Any, float], None]
"""Takes a result and a factor on the tolerance, and raises if the result is wrong."""


class WrongResultError(RuntimeError):
    """A result differs from the reference."""


def sample(count: int) -> list[int]:
    """Return the indices to check, of `count` sequences or tokens."""
    return sorted({0, count // 3, 2 * count // 3, count - 1})


def sampled_rows(count: int, thorough: bool = False) -> slice:
    """Return all rows, or a few with the last. Their step is odd, to fall all over a kernel's tiles."""
    step = 1 if thorough else count // _SAMPLED_ROWS | 1
    return slice((count - 1) % step, count, step)


class Sample(NamedTuple):
    """What a part of a result should be."""

    name: str
    rows: int | slice
    expected: Tensor


def check_samples(samples: Sequence[Sample]) -> Check:
    """Return a check that a result is finite, and right in these parts."""

    def check(out: Tensor, slack: float) -> None:
        check_finite(out)
        for name, rows, expected in samples:
            check_rows(name, out[rows], expected, slack * TOLERANCE)

    return check


def require(name: str, expectation: Expectation, got: Tensor) -> None:
    if fault := expectation.fault(got):
        raise WrongResultError(f"{name} is wrong: {fault}")


def check_finite(out: Tensor) -> None:
    """Cover the rows that a sample leaves out."""
    if not out.isfinite().all():
        raise WrongResultError("out holds NaN or infinity")


def check_rows(name: str, got: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Raise unless each element is within the tolerance of its own size plus its row's RMS.

    An fp8 element may also be the code next to the expected one.
    """
    if got.shape != expected.shape:
        raise WrongResultError(f"{name} has shape {list(got.shape)}, expected {list(expected.shape)}")
    step = torch.finfo(got.dtype).eps if got.is_floating_point() and got.element_size() == 1 else 0.0
    expected = expected.double()
    _require_near(name, got, expected, (tolerance + step) * expected.abs() + tolerance * rms(expected))


def check_noisy_rows(name: str, got: Tensor, expected: Tensor, noise: float) -> None:
    """Judge a result made from rounded intermediates, any of which may have rounded the other way.

    That spreads an error over a whole row. Its RMS may be `noise` times the row's, and an element gets four
    times that tolerance.
    """
    check_rows(name, got, expected, 4 * noise)
    error = rms(got.double() - expected)
    _require_near(
        f"{name}, by the RMS error of a row,", error, torch.zeros_like(error), noise * rms(expected)
    )


def _require_near(name: str, got: Tensor, expected: Tensor, slack: Tensor) -> None:
    """In float64, so that the slack is all that is allowed. Where it is NaN, nothing is."""
    require(name, Near(expected, expected.nan_to_num(), slack), got.double())
