"""Judges a result before it is timed: which rows, and with what slack.

The tests' slack accounts for Tenon's own rounding. Here peers must pass too, however they round.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tenon import reference
from tenon._testing.call import Call
from tenon._testing.judge import Expectation, Near, rms
from tenon._testing.memory import Mirror
from tenon.bench.draw import allocating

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


def expected_of(call: Call, **changes: Any) -> Any:
    """Return the reference's result for the call with these arguments changed."""
    return getattr(reference, call.operator.__name__)(**allocating(call).arguments | changes)


def judge_rows(call: Call, thorough: bool, *by_token: str) -> Check:
    """Judge sampled rows of each result, and that all are finite. `by_token` names inputs with such rows."""
    tensors = call.tensors()
    rows = sampled_rows(len(tensors[by_token[0]]), thorough)
    for name in by_token:
        call = call.with_field(name, tensors[name][rows])
    expected = expected_of(call)

    def check(result: Any, slack: float) -> None:
        pairs = zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
        for name, (got, right) in zip(("out", "residual_out"), pairs, strict=False):
            check_finite(got)
            check_rows(name, got[rows], right, slack * TOLERANCE)

    return check


def judge_write(call: Call, *cache: str) -> Check:
    """Empty the tensors of a cache. Judge all of them, and the query that the call returns."""
    written = [call.tensors()[name].zero_() for name in cache]
    mirror = Mirror(written[0].device)
    expected = expected_of(call, cache=mirror(call["cache"]))

    def check(q_out: Tensor, slack: float) -> None:
        check_rows("q", q_out, expected)
        for tensor in written:
            check_rows("the cache", tensor, mirror(tensor))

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
