"""The classes of transformers that Tenon serves, and the block that stands for each attention and MLP."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek_v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

from tenon.transformers._attention import GroupedAttention, Llama4Attention
from tenon.transformers._blocks import Attention, GatedMlp, Mlp
from tenon.transformers._mla import MlaAttention
from tenon.transformers._moe import Moe

# Each family names its classes alike: a prefix, and then the part.
_DENSE = {"Llama": llama, "Mistral": mistral, "Qwen2": qwen2, "Qwen3": qwen3}
_SPARSE = {
    "Mixtral": mixtral,
    "Qwen3Moe": qwen3_moe,
    "DeepseekV2": deepseek_v2,
    "DeepseekV3": deepseek_v3,
    "Llama4Text": llama4,
}


def _classes(part: str, families: dict[str, Any] = _DENSE | _SPARSE) -> tuple[Any, ...]:
    found = (getattr(module, prefix + part, None) for prefix, module in families.items())
    return tuple(filter(None, found))


MODELS: tuple[Any, ...] = (*_classes("ForCausalLM"), llama4.Llama4ForCausalLM)
# Of the last two, which also have a vision model, the text model is loaded.
MODEL_TYPES = [*(model.config_class.model_type for model in MODELS), "llama4", "kimi_k25"]
STACKS = _classes("Model")
SPARSE_STACKS = _classes("Model", _SPARSE)
LAYERS = _classes("DecoderLayer")
NORMS = _classes("RMSNorm")
WEIGHTLESS_NORMS = _classes("L2Norm") + _classes("WeightlessRMSNorm")  # Its older name, and its newer
ROTARIES = _classes("RotaryEmbedding")
EXPERTS = _classes("Experts")
ROUTERS = (*_classes("TopKRouter"), *_classes("TopkRouter"), llama4.Llama4Router)
GATED_MLPS = _classes("MLP")

# The code that the blocks stand for: methods of these classes, and functions in their files
METHODS = "forward", "_apply_gate", "expand_kv", "_norm"
FUNCTIONS = (
    *("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "apply_rotary_emb", "rotate_half"),
    *("eager_attention_forward", "repeat_kv"),
    *("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"),
)
# The registries of code, by the config's setting that selects from each
REGISTRIES = (
    ("attn_implementation", ALL_ATTENTION_FUNCTIONS),
    ("attn_implementation", ALL_MASK_ATTENTION_FUNCTIONS),
    ("experts_implementation", ALL_EXPERTS_FUNCTIONS),
)

# A block is made from its module, (for attention) its layer's place in the stack, and a tensor with the
# model's type and device.
ATTENTIONS: dict[type, Callable[[Any, int, Tensor], Attention]] = {
    **dict.fromkeys(_classes("Attention", _DENSE), GroupedAttention),
    mixtral.MixtralAttention: GroupedAttention,
    qwen3_moe.Qwen3MoeAttention: GroupedAttention,
    deepseek_v2.DeepseekV2Attention: MlaAttention,
    deepseek_v3.DeepseekV3Attention: MlaAttention,
    llama4.Llama4TextAttention: Llama4Attention,
}

MLPS: dict[type, Callable[[Any, Tensor], Mlp]] = {
    **dict.fromkeys(GATED_MLPS, GatedMlp),
    mixtral.MixtralSparseMoeBlock: Moe,
    qwen3_moe.Qwen3MoeSparseMoeBlock: Moe,
    deepseek_v2.DeepseekV2Moe: Moe,
    deepseek_v3.DeepseekV3MoE: Moe,
    llama4.Llama4TextMoe: Moe,
}


def globals_of(stack: Any) -> dict[str, Any]:
    """Return the names of the file that defines a model's layers."""
    return vars(sys.modules[type(stack).__module__])


def mlp_name(layer: Any) -> str:
    """Return the attribute that holds a decoder layer's MLP or experts."""
    return "feed_forward" if isinstance(layer, llama4.Llama4TextDecoderLayer) else "mlp"
