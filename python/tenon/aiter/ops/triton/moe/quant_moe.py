"""The quantiser before `moe_gemm_a8w4`."""

from torch import Tensor

from tenon import Scheme, quantize
from tenon.aiter.utility import dtypes


def downcast_to_static_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """Return x / scale, saturated, in the device's fp8."""
    return quantize(x, Scheme(dtypes.fp8, "tensor", static_scale=scale)).codes
