"""MLA's two RMSNorms in one launch."""

from torch import Tensor

from tenon import SecondNorm, rms_norm_quantize
from tenon.ops._outputs import like


def _fused_qk_rmsnorm(
    q_out: Tensor | None,
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k_out: Tensor | None,
    k: Tensor,
    k_weight: Tensor,
    k_eps: float,
) -> tuple[Tensor, Tensor]:
    """Return the norms of q and k. An output of None is allocated. vLLM calls this by its private name."""
    q_out, k_out = like(q, q_out), like(k, k_out)
    rms_norm_quantize(q, q_weight, None, q_eps, second=SecondNorm(k, k_weight, k_out, k_eps), normed=q_out)
    return q_out, k_out
