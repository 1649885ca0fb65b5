"""The operator of vLLM's own that its AITER attention depends on."""

from torch import Tensor

from tenon import merge_attention
from tenon.aiter._fp8 import typed


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Join two attention results [T, H, D] by their LSEs [H, T]. An infinite LSE marks an empty side."""
    merge_attention(
        prefix_output,
        prefix_lse,
        suffix_output,
        suffix_lse,
        tokens_with_a=prefill_tokens_with_context,
        out_scale=output_scale,
        out=typed(output),
        lse=output_lse,
    )
