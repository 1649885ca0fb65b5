"""Two RMSNorms in one launch, the first quantised."""

from torch import Tensor

from tenon import Quantized, Scheme, SecondNorm, rms_norm_quantize
from tenon.ops._outputs import like


def quantized_norms(
    scheme: Scheme,
    first: tuple[Tensor, Tensor, float],
    second: tuple[Tensor | None, Tensor | None, float | None],
    residual: Tensor | None,
    keep_normed: bool,
) -> tuple[Quantized, Tensor | None, Tensor | None, Tensor | None]:
    """A norm is (x, weight, eps). Return the first quantised and not, the second, and x + residual."""
    (x, weight, eps), (x2, weight2, eps2) = first, second
    normed = like(x, None) if keep_normed else None
    total = None if residual is None else like(x, None)
    other = None if x2 is None else SecondNorm(x2, weight2, like(x2, None), eps if eps2 is None else eps2)
    result = rms_norm_quantize(
        *(x, weight, scheme, eps),
        residual=residual,
        second=other,
        residual_out=total,
        normed=normed,
    )
    assert result is not None
    return result, normed, None if other is None else other.out, total
