"""Judges a result against the reference before it is timed."""

import torch
from torch import Tensor

# Rounding to bf16 costs up to 0.4%, and attention and the peers round more than once.
_TOLERANCE = 0.02


class WrongResultError(RuntimeError):
    """A result differs from the reference."""


def check_rows(name: str, got: Tensor, expected: Tensor) -> None:
    """Raise unless each element is within the tolerance of its own size plus its row's RMS."""
    if got.shape != expected.shape:
        raise WrongResultError(f"{name} has shape {list(got.shape)}, expected {list(expected.shape)}")
    got, expected = got.flatten(0, -2).float(), expected.flatten(0, -2).to(got.device, torch.float32)
    allowed = _TOLERANCE * (expected.abs() + expected.square().mean(-1, keepdim=True).sqrt())
    wrong = ~((got - expected).abs() <= allowed)  # Written so that NaN is wrong.
    if rows := int(wrong.any(-1).sum()):
        row, column = divmod(int(wrong.byte().argmax()), got.shape[1])
        raise WrongResultError(
            f"{name} is wrong in {rows} of {len(got)} rows: [{row}, {column}] is "
            f"{float(got[row, column]):.4g}, expected {float(expected[row, column]):.4g}"
        )
