"""Small seeded checkpoints for vLLM, each with the transformers model that computes the same."""

from unittest import mock

import torch

from tenon import Scheme, reference
from tests.transformers.checkpoints import FORMATS, Writer, save, to_mxfp4
from tests.transformers.models import EXPERTS, SPARSE, VOCAB, build
from tests.transformers.weight_only import TOOLS, quantised_tensors
from tests.vllm.kimi_k3 import add_kimi_k3

# vLLM's own CPU kernels take only some head sizes, and in MLA only DeepSeek's 512 + 64.
_SIZES = {"hidden_size": 256, "intermediate_size": 256}
_MLA = {
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "moe_intermediate_size": 128,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_GDN = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_V3 = (
    _MLA
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_shared_experts": 1}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
)
_V32 = SPARSE["deepseek_v3"] | _V3 | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 48}
_KDA = {
    "kda_layers": [1],
    "full_attn_layers": [2],
    "num_heads": 2,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}
_KIMI = _MLA | {
    "linear_attn_config": _KDA,
    "q_lora_rank": None,
    "num_key_value_heads": 4,
    "mla_use_nope": True,
    "first_k_dense_replace": 0,  # transformers saves a dense MLP under the experts' name.
    "num_experts": EXPERTS,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
}
_KIMI_K3 = _KIMI | {
    "num_hidden_layers": 3,
    "linear_attn_config": _KDA | {"kda_layers": [1, 3], "use_full_rank_gate": True, "gate_lower_bound": -5.0},
    "q_lora_rank": 128,
    "mla_use_output_gate": True,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": _SIZES["hidden_size"],
    "latent_moe_use_norm": True,
    "num_experts_per_token": EXPERTS,  # The mixing of residuals would unsettle any choice.
}
_SETTINGS = {
    "qwen2": {},  # Biases
    "qwen3": {"head_dim": 64},
    "gemma2": {
        "head_dim": 64,
        "query_pre_attn_scalar": 16,
        "sliding_window": 40,
        "attn_logit_softcapping": 5.0,
    },
    "qwen3_5_text": _GDN,
    "qwen3_next": _GDN
    | dict.fromkeys(("num_experts", "num_experts_per_tok"), EXPERTS)
    | dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    "qwen3_moe": {"moe_intermediate_size": 128, "norm_topk_prob": True},
    "deepseek_v2": _MLA | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _V3,
    "deepseek_v32": _V32,
    # Its second layer reuses the keys that the first chose.
    "glm_moe_dsa": _V32
    | {
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "indexer_rope_interleave": True,
        "index_topk_pattern": "FS",
    },
    "kimi_linear": _KIMI,
    "kimi_k3": _KIMI_K3,
    "gpt_oss": {
        "head_dim": 64,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "sliding_window": 40,
        "rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
}
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


@torch.no_grad()
def write(folder, kind, scheme=None, **settings):
    """Save the checkpoint, and return the model that it stands for."""
    folder.mkdir()
    model = build("kimi_linear" if kind == "kimi_k3" else kind, **_SIZES | _SETTINGS[kind] | settings)
    model.config.architectures = [type(model).__name__]
    model.set_attn_implementation("eager")
    _settle_routing(model)
    _round_index_vectors(model)
    if kind == "kimi_k3":
        add_kimi_k3(model)
    if scheme is None:
        model.save_pretrained(folder)
    elif scheme in TOOLS:
        save(folder, model, quantised_tensors(model, TOOLS[scheme]), TOOLS[scheme].settings)
    elif scheme == "mxfp4":
        _save_gpt_oss(model, folder)
    else:
        writer = Writer(model, scheme, "cpu")
        model = writer.simulated
        # One scale a tensor has two forms: compressed-tensors', and the plain fp8 method's.
        own_form = scheme == "fp8-tensor" and kind.startswith("deepseek")
        save(folder, model, writer.tensors, _STATIC_FP8 if own_form else _with_targets(FORMATS[scheme]))
    return model


def _settle_routing(model):
    """Make each token's experts the same in every engine: at a near-tie, rounding would choose them.

    The routers read only the first columns of the hidden state. No layer adds to those, so a norm can only
    scale them, and each token's are drawn so that neither that scale nor a little noise changes its choice.
    """
    generator = torch.Generator().manual_seed(0)
    embedding = model.get_input_embeddings().weight
    candidates = torch.randn(5000, EXPERTS, generator=generator).bfloat16()
    settled = torch.ones(len(candidates), dtype=torch.bool)
    routed = [layer for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    if not routed:
        return
    for layer in routed:
        router = getattr(layer.mlp, "gate", None) or layer.mlp.router
        router.weight[:, EXPERTS:] = 0
        router.weight *= 4
        if getattr(router, "bias", None) is not None:
            router.bias.zero_()
        columns = candidates * layer.post_attention_layernorm.weight[:EXPERTS]
        logits = columns.float() @ router.weight[:, :EXPERTS].float().T
        choices = [
            _choice(
                model.config, router, scale * (logits + 0.03 * torch.randn(logits.shape, generator=generator))
            )
            for scale in torch.linspace(0.5, 4, 64)
        ]
        settled &= (torch.stack(choices) == choices[0]).all(0).all(1)
    embedding *= 4
    embedding[:, :EXPERTS] = candidates[settled][:VOCAB]
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            outputs_last = "bias" in name or (model.config.model_type == "gpt_oss" and "experts" in name)
            parameter.narrow(-1 if outputs_last else -2, 0, EXPERTS).mul_(1e-4)


def _round_index_vectors(model):
    """Engines keep the indexer's queries and keys in fp8, and transformers does not."""
    scheme, matmul = Scheme(torch.float8_e4m3fn, rule="round_up"), torch.matmul

    def rounded(x):
        return reference.dequantize(reference.quantize(x.flatten(0, -2), scheme)).view(x.shape).float()

    def product(a, b):
        is_scores = a.shape[-1] == model.config.index_head_dim
        return matmul(rounded(a), rounded(b.mT).mT) if is_scores else matmul(a, b)

    for name, module in model.named_modules():
        if name.endswith("indexer"):
            module.forward = mock.patch("torch.matmul", product)(module.forward)


def _choice(config, router, logits):
    bias = getattr(router, "e_score_correction_bias", None)
    options = {"scoring": "sigmoid", "bias": bias} if bias is not None else {}
    if hasattr(config, "n_group"):
        options |= {"groups": config.n_group, "kept_groups": config.topk_group}
    return reference.route(logits, config.num_experts_per_tok, **options)[1].sort().values


def _with_targets(settings):
    if "config_groups" not in settings:
        return settings
    groups = {name: group | {"targets": ["Linear"]} for name, group in settings["config_groups"].items()}
    return settings | {"config_groups": groups, "ignore": ["lm_head", "re:.*mlp.gate$"]}


def _save_gpt_oss(model, folder):
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, tensors[f"{name}_scales"] = to_mxfp4(tensors.pop(name).mT)
        tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
    save(folder, model, tensors, {"quant_method": "mxfp4"})
