"""What vLLM imports before it trusts `chunk_gated_delta_rule_opt_vk`. It never calls the two stages."""

import torch
from torch import Tensor

from tenon._limits import MAX_DELTA_SIZE
from tenon.aiter._arguments import placeholder

_STAGES = "separate stages of the delta rule; call chunk_gated_delta_rule_opt_vk"
gdn_prepare_fwd_flydsl = placeholder("gdn_prepare_fwd_flydsl", _STAGES)
chunk_gated_delta_rule_fwd_h_flydsl_opt = placeholder("chunk_gated_delta_rule_fwd_h_flydsl_opt", _STAGES)


def gdn_prepare_flydsl_supported(k: Tensor, v: Tensor, *, BT: int = 64) -> bool:
    """Say whether `chunk_gated_delta_rule_opt_vk` takes these keys and values."""
    takes_types = k.dtype == v.dtype and k.dtype in (torch.bfloat16, torch.float16)
    return takes_types and max(k.shape[-1], v.shape[-1]) <= MAX_DELTA_SIZE
