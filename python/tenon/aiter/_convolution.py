"""What the first call of Qwen's decode hands to the second."""

from dataclasses import dataclass

from torch import Tensor

from tenon import ShortConv


@dataclass(frozen=True)
class Unconvolved:
    """Stands for the convolution's result. It is no tensor, so any use but the second call fails."""

    q: Tensor
    k: Tensor
    v: Tensor
    conv: ShortConv
    slots: Tensor
