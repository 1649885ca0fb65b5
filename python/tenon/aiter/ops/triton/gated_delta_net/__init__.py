"""Qwen's gated delta rule at prefill."""

from tenon.aiter._delta_plan import build_gated_delta_rule_prefill_metadata
from tenon.aiter.ops.triton.gated_delta_net.gated_delta_rule import chunk_gated_delta_rule_opt_vk

__all__ = ["build_gated_delta_rule_prefill_metadata", "chunk_gated_delta_rule_opt_vk"]

# Tenon convolves only inside the delta rule. vLLM's Kimi-K3 imports this name without a probe, and takes None
# to mean that it should run its own convolution.
causal_conv1d_split_qkv_triton_tile_fn = None
