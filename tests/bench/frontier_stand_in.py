"""vLLM's kernels of the delta rule, the indexer and sparse MLA, as in vllm_stand_in.py."""

import torch

from tenon import Decay, GatedNorm, IndexKeys, ShortConv, reference

FP8 = torch.float8_e4m3fn


def _heads(mixed, state):
    heads, size = state.shape[1:3]
    rows = mixed.unflatten(1, (-1, size))
    return rows.split([(rows.shape[1] - heads) // 2] * 2 + [heads], 1)


def fused_kda_decode(
    x, weight, bias, conv_state, raw_g, raw_beta, A_log, dt_bias, slots, state, out, bound, *norm
):
    assert bias is None and weight.is_contiguous() and weight.shape[:2] == (3, 4)
    out[0] = reference.gated_delta_rule(
        *(*_heads(x, state), raw_g[0], raw_beta[0], state, slots),
        conv=ShortConv(weight.mT.flatten(0, 1), conv_state.mT),
        decay=Decay(A_log, dt_bias.view(raw_g.shape[2:]), bound),
        norm=GatedNorm(*norm, "sigmoid"),
    )
    return out


def fwd(
    q,
    k,
    v,
    g,
    beta,
    scale,
    out,
    workspace,
    A_log,
    dt_bias,
    lower_bound,
    cu_seqlens,
    initial_state,
    final_state,
):
    decay, state = Decay(A_log, dt_bias, lower_bound), final_state.copy_(initial_state)
    out[0] = reference.gated_delta_rule(
        q[0], k[0], v[0], g[0], beta[0], state, cu_seqlens=cu_seqlens, decay=decay, scale=scale
    )


def causal_conv1d_update(x, conv_state, weight, bias, activation, conv_state_indices, out):
    assert (bias, activation) == (None, "silu")
    window = torch.cat([conv_state[conv_state_indices], x[..., None]], 2)
    conv_state[conv_state_indices] = window[..., 1:]
    out.copy_(torch.nn.functional.silu((window.float() * weight).sum(2)))


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, ssm_state_indices, use_qk_l2norm_in_kernel
):
    inputs = *_heads(mixed_qkv, initial_state), a, b, initial_state, ssm_state_indices
    out[:, 0] = reference.gated_delta_rule(
        *inputs, decay=Decay(A_log, dt_bias), scale=scale, l2_norm=use_qk_l2norm_in_kernel
    )


def chunk_gated_delta_rule(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens):
    state, finished = initial_state.clone(), {"l2_norm": False, "sigmoid_beta": False}
    return reference.gated_delta_rule(
        q[0], k[0], v[0], g[0], beta[0], state, cu_seqlens=cu_seqlens, **finished
    )[None], state


def rmsnorm_fn(x, weight, bias, z, eps):
    return reference.gated_rms_norm(x, z, weight, eps)


def sparse_decode(q, k_cache, indices, scale):
    assert q.shape[1:3] in ((1, 64), (1, 128)) and k_cache.shape[1:] == (64, 1, 656)
    parts, cache = q[:, 0].split([512, 64], -1), k_cache[:, :, 0].view(FP8)
    return reference.sparse_mla_attention(*parts, cache, indices[:, 0], scale=scale)[:, None]


def fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k):
    """Each row starts at its first key."""
    logits = reference.index_logits(
        q[0], weights, IndexKeys(kv[0], scales=kv[1]), cu_seqlen_ke, starts=cu_seqlen_ks
    )
    return torch.stack(
        [row.roll(-int(start))[:max_seqlen_k] for row, start in zip(logits, cu_seqlen_ks, strict=True)]
    )


def fp8_fp4_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_tables, schedule_metadata, max_model_len
):
    assert context_lens.shape == q[0].shape[:2] and schedule_metadata == "schedule"
    keys = IndexKeys(kv_cache[:, :, 0].view(FP8), block_tables)
    return reference.index_logits(q[0].flatten(0, 1), weights, keys, context_lens.flatten())[
        :, :max_model_len
    ]


class TopK:
    """It lists the keys backwards."""

    def __call__(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len):
        self.forward_prefill(logits, None, seq_lens.flatten(), topk_indices, topk_tokens)

    def forward_prefill(self, logits, row_starts, row_ends, topk_indices, topk_tokens):
        topk_indices.copy_(reference.top_keys(logits, row_ends, topk_tokens, starts=row_starts).flip(1))
