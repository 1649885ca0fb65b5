"""AITER's helpers for MXFP4."""

from torch import Tensor

from tenon.aiter.ops.shuffle import shuffle_scale


def e8m0_shuffle(scale: Tensor) -> Tensor:
    """Return `shuffle_scale` in its plain form."""
    return shuffle_scale(scale)
