"""Judges a result against the reference before it is timed."""

import torch
from torch import Tensor

# Rounding to bf16 costs up to 0.4%, and attention and the peers round more than once.
TOLERANCE = 0.02


class WrongResultError(RuntimeError):
    """A result differs from the reference."""


def sample(count: int) -> list[int]:
    """Return the indices to check, of `count` sequences or tokens."""
    return sorted({0, count // 3, 2 * count // 3, count - 1})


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
    got, expected = got.flatten(0, -2).float(), expected.flatten(0, -2).to(got.device, torch.float32)
    allowed = (tolerance + step) * expected.abs() + tolerance * _rms(expected)
    wrong = ~((got - expected).abs() <= allowed)  # Written so that NaN is wrong.
    if rows := int(wrong.any(-1).sum()):
        row, column = divmod(int(wrong.byte().argmax()), got.shape[1])
        raise WrongResultError(
            f"{name} is wrong in {rows} of {len(got)} rows: [{row}, {column}] is "
            f"{float(got[row, column]):.4g}, expected {float(expected[row, column]):.4g}"
        )


def check_noisy_rows(name: str, got: Tensor, expected: Tensor, noise: float) -> None:
    """Judge a result made from rounded intermediates, any of which may have rounded the other way.

    That spreads an error over a whole row. Its RMS may be `noise` times the row's, and an element gets four
    times that tolerance.
    """
    check_rows(name, got, expected, 4 * noise)
    expected = expected.to(got.device, torch.float32)
    error = float((_rms(got.float() - expected) / _rms(expected)).nan_to_num().max())  # Zero rows are right.
    if error > noise:
        raise WrongResultError(f"{name} has a row that is off by {error:.1%}, expected at most {noise:.1%}")


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()
