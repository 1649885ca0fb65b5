"""RMSNorm into wider rows, as gpt-oss's experts read them."""

from torch import Tensor

from tenon import add_rms_norm, rms_norm
from tenon.ops._outputs import like, size, with_width


def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the RMSNorm of x, padded with zeros; with `res`, that of x + res, and the sum."""
    width = size(x, -1)
    padding = -width % x_pad_to_multiple if x_pad_to_multiple > 0 else 0
    out = x.new_zeros(with_width(x, width + padding)) if padding else like(x, None)
    if res is None:
        rms_norm(x, weight, epsilon, out=out[..., :width])
        return out
    total = like(res, None)
    add_rms_norm(x, res, weight, epsilon, out=out[..., :width], residual_out=total)
    return out, total
