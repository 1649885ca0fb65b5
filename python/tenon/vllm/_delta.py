"""Linear attention by the gated delta rule: Qwen's GDN layers, and Kimi's KDA ones."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _encode_layer_name

import tenon
from tenon._limits import CHECKPOINT_ALIGNMENT, MAX_DELTA_SIZE
from tenon.vllm._releases import check_replacement
from tenon.vllm._support import Site, require

# Importing these classes would import their kernels.
_QWEN, _KIMI = "QwenGatedDeltaNetAttention", ("KimiGatedDeltaNetAttention", "KimiK3DeltaAttention")


def owns(layer: nn.Module, site: Site) -> bool:
    return isinstance(layer, GatedDeltaNetAttention)


def parts(model: nn.Module) -> set[nn.Module]:
    """Return the convolutions and gated norms, which look like layers of other families."""
    layers = (layer for layer in model.modules() if isinstance(layer, GatedDeltaNetAttention))
    return {
        part for layer in layers for name, part in layer.named_children() if name.endswith(("conv1d", "norm"))
    }


def take(layer: Any, site: Site) -> str:
    kind, cache = type(layer).__name__, site.config.cache_config
    require(kind in (_QWEN, *_KIMI), f"Tenon has no operator for {kind}")
    require(not getattr(cache, "use_replayssm", False), "its states are kept for replay")
    require(
        layer.conv1d.weight.shape[-1] == 4 and layer.conv1d.bias is None,
        "its convolution is not of 4 taps with no bias",
    )
    require(max(layer.get_state_shape()[1][1:]) <= MAX_DELTA_SIZE, f"its heads are over {MAX_DELTA_SIZE}")
    require(
        layer.get_state_dtype()[0] == site.config.model_config.dtype,
        "its convolution's state has another type",
    )
    if kind == _QWEN:
        require(layer.activation in ("silu", "swish"), f"its convolution ends in {layer.activation}")
        # Qwen3.5's model for CUDA calls the second directly.
        layer._forward_method = layer.forward_cuda = functools.partial(_project_and_attend, layer)
        layer._forward_core = functools.partial(_attend_as_qwen, layer)
    else:
        forward = functools.partial(_attend_as_kimi, layer)
        check_replacement(forward, layer._forward)
        layer._forward = eager_break_during_capture(forward)
    if alignment := getattr(layer, "get_cache_checkpoint_alignment", lambda: None)():
        layer.get_cache_checkpoint_alignment = lambda: math.lcm(alignment, CHECKPOINT_ALIGNMENT)
    return "gated_delta_rule"


def _project_and_attend(layer: Any, hidden_states: Tensor, qkvz_input: Any = None) -> Any:
    """Both projections go whole through vLLM's own opaque operator, at which its graphs are already cut."""
    qkvz = layer.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)[0]
    ba = layer.in_proj_ba(hidden_states)[0]
    out = qkvz.new_empty((qkvz.shape[0], layer.num_v_heads // layer.tp_size, layer.head_v_dim))
    torch.ops.vllm.qwen_gdn_attention_core(
        qkvz, ba, qkvz.new_empty(0), out, layer_name=_encode_layer_name(layer.prefix)
    )
    return layer.out_proj(out.flatten(1))[0]


def _attend_as_qwen(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    """It has the names of the method that it replaces, and the values that `_project_and_attend` gives."""
    if layer.gqa_interleaved_layout:
        q, k, v, z, b, a = layer.fix_query_key_value_ordering(mixed_qkv, b)
    else:
        widths = [
            width // layer.tp_size
            for width in (layer.key_dim, layer.key_dim, layer.value_dim, layer.value_dim)
        ]
        sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim, layer.head_v_dim
        q, k, v, z = (
            x.unflatten(1, (-1, size)) for x, size in zip(mixed_qkv.split(widths, 1), sizes, strict=True)
        )
        b, a = layer.split_ba(b)
    norm = tenon.GatedNorm(
        z, layer.norm.weight, layer.norm.eps, "sigmoid" if layer.norm.activation == "sigmoid" else "silu"
    )
    decay = tenon.Decay(layer.A_log, layer.dt_bias)
    _attend(layer, [q, k, v, a, b], decay, norm, core_attn_out, getattr(layer, "beta_scale", 1.0))


def _attend_as_kimi(
    layer: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    heads = g1.shape[2:]
    decay = tenon.Decay(layer.A_log.flatten(), layer.dt_bias.view(heads), layer.gate_lower_bound or 0.0)
    norm = tenon.GatedNorm(g2, layer.o_norm.weight, layer.o_norm.eps, "sigmoid")
    _attend(
        layer, [*mixed_qkv.unflatten(1, (3, *heads)).unbind(1), g1[0], beta[0]], decay, norm, core_attn_out[0]
    )


def _attend(
    layer: Any,
    inputs: list[Tensor],
    decay: tenon.Decay,
    norm: tenon.GatedNorm,
    out: Tensor,
    beta_scale: float = 1.0,
) -> None:
    """Drafts take one call, and all other sequences another."""
    batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if batch is None:  # vLLM is measuring memory, and has no states yet.
        out.zero_()
        return
    history, state = layer.kv_cache[:2]
    # On some CPUs vLLM repacks the weight for its own kernel, and keeps the plain one under this name.
    weight = getattr(layer.conv1d, "_cpu_unpacked_conv_weight", layer.conv1d.weight).flatten(1)
    conv = tenon.ShortConv(weight, history.mT if is_conv_state_dim_first() else history)

    def run(tokens: Tensor | slice, slots: Tensor, **options: Any) -> None:
        q, k, v, a, b, gate, own = (x[tokens] for x in (*inputs, norm.gate, out))
        options |= {"conv": conv, "decay": decay, "norm": norm._replace(gate=gate), "beta_scale": beta_scale}
        tenon.gated_delta_rule(q, k, v, a, b, state, slots, **options, out=own)
        if isinstance(tokens, Tensor):
            out[tokens] = own

    drafts, others = batch.num_spec_decodes, batch.num_prefills + batch.num_decodes
    everything = slice(batch.num_actual_tokens)
    if drafts:
        run(
            _tokens(batch, "spec") if others else everything,
            batch.spec_state_indices_tensor[:drafts],
            cu_seqlens=batch.spec_query_start_loc[: drafts + 1],
            accepted=batch.num_accepted_tokens[:drafts],
        )
    if not others:
        return
    tokens, slots = _tokens(batch, "non_spec") if drafts else everything, batch.non_spec_state_indices_tensor
    if not batch.num_prefills:
        return run(tokens, slots[: batch.num_decode_tokens if drafts else batch.num_actual_tokens])
    stop = getattr(batch, "checkpoint", None)
    run(
        tokens,
        slots,
        cu_seqlens=batch.non_spec_query_start_loc,
        has_state=batch.has_initial_state,
        checkpoints=stop and tenon.Checkpoints(stop.checkpoint_offsets.int(), stop.state_indices.int()),
    )


def _tokens(batch: Any, kind: str) -> Tensor | slice:
    """Those of one kind, in a batch that has both. Kimi-K3's gives a range if they do not interleave."""
    start = getattr(batch, f"{kind}_token_start", None)
    if start is None:
        return torch.as_tensor(getattr(batch, f"{kind}_token_indx"))
    count = (
        batch.num_spec_decode_tokens if kind == "spec" else batch.num_prefill_tokens + batch.num_decode_tokens
    )
    return slice(start, start + count)
