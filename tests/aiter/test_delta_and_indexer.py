"""The delta rule and the indexer under AITER's names, called as vLLM calls them."""

import pytest
import torch

from tenon import reference
from tenon._testing.delta import delta_call
from tenon._testing.gate import output_gate_call
from tenon._testing.memory import Mirror, int32, normal
from tenon._testing.sparse import index_logits_call, top_keys_call, write_index_call
from tenon.aiter.ops.cache import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache
from tenon.aiter.ops.topk import top_k_per_row_decode, top_k_per_row_prefill
from tenon.aiter.ops.triton.attention.chunk_kda import chunk_kda
from tenon.aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits
from tenon.aiter.ops.triton.attention.kda import fused_recurrent_kda, fused_recurrent_kda_packed_decode
from tenon.aiter.ops.triton.attention.pa_mqa_logits import deepgemm_fp8_paged_mqa_logits
from tenon.aiter.ops.triton.causal_conv1d_update_single_token import (
    fused_reshape_causal_conv1d_update_single_token,
)
from tenon.aiter.ops.triton.fusions.fused_sigmoid_mul import fused_sigmoid_mul
from tenon.aiter.ops.triton.gated_delta_net import chunk_gated_delta_rule_opt_vk
from tenon.aiter.ops.triton.gated_delta_net.fused_rearrange_sigmoid_gdr import (
    fused_rearrange_sigmoid_gated_delta_rule,
)
from tenon.reference._sparse import read_index_cache

KIMI = {"heads": (2, 2), "size": (32, 32), "gates": "bounded", "norm": "sigmoid"}


def fp8(_):
    return torch.float8_e4m3fn


def twins(call):
    mirror = Mirror("cpu")
    return mirror, mirror(call.arguments)


def gates(given):
    decay = given["decay"]
    return {"A_log": decay.a_log, "dt_bias": decay.dt_bias.flatten(), "lower_bound": decay.lower_bound}


def decode_arguments(given):
    conv, norm = given["conv"], given["norm"]
    return gates(given) | {
        "initial_state": given["state"],
        "ssm_state_indices": given["slots"],
        "conv_state": conv.state.mT,
        "conv_weight": conv.weight.view(3, -1, 4).mT.contiguous(),
        "norm_weight": norm.weight,
        "norm_eps": norm.eps,
    }


def test_a_packed_decode():
    mirror, given = twins(call := delta_call([1, 1, 1], padding=True, **KIMI))
    mixed = torch.cat([given[name].flatten(1) for name in "qkv"], 1)
    fused_recurrent_kda_packed_decode(
        mixed,
        given["a"],
        given["b"],
        **decode_arguments(given),
        out_gate=given["norm"].gate,
        out=given["out"],
    )
    assert call.faults(mirror) == []


def test_drafts():
    mirror, given = twins(call := delta_call([3, 1], drafts=3, **KIMI))
    fused_recurrent_kda(
        *(given[name][None] for name in "qkvab"),
        **decode_arguments(given),
        cu_seqlens=given["cu_seqlens"],
        num_accepted_tokens=given["accepted"],
        out_gate=given["norm"].gate[None],
        out=given["out"][None],
    )
    assert call.faults(mirror) == []


@pytest.mark.parametrize("cached", [True, False])
def test_a_prefill(cached):
    call = delta_call([40, 3], **KIMI | {"norm": None}, conv=False, slots=cached, fresh=cached)
    mirror, given = twins(call)
    options = {"initial_state": given["state"], "output_final_state": True}
    if cached:
        options = {
            "state_cache": given["state"],
            "state_indices": given["slots"],
            "has_initial_state": given["has_state"].bool(),
        }
    tokens = (given[name][None] for name in "qkvab")
    _, final = chunk_kda(
        *tokens, **gates(given), cu_seqlens=given["cu_seqlens"], out=given["out"][None], **options
    )
    if not cached:
        assert torch.equal(given["state"], call["state"])
        given["state"].copy_(final)
    assert call.faults(mirror) == []


QWEN = {"heads": (2, 4), "size": (32, 16), "norm": None, "ragged": True}


def qwens_convolution(given, z, qkvz_layout="flat", **options):
    """Return the first call's result, and the z that it wrote in a buffer with a spare row."""
    runs = 2 if qkvz_layout == "interleaved" else 1
    x, ba = (
        torch.cat([part.reshape(len(z), runs, -1) for part in parts], 2).flatten(1)
        for parts in ((given["q"], given["k"], given["v"], z), (given["b"], given["a"]))
    )
    z_out, out = torch.full((2, len(z) + 1, 4, 16), torch.nan, dtype=z.dtype)
    arguments = {"activation": "silu", "conv_state_indices": given["slots"], "qkvz_layout": qkvz_layout}
    conv = given["conv"]
    result = fused_reshape_causal_conv1d_update_single_token(
        x, len(z), 2, 4, 32, 16, ba, z_out, out, conv.state.mT, conv.weight, **arguments | options
    )
    assert not out.any()
    return result, z_out


def qwens_recurrence(given, qkv, b, a, **options):
    arguments = {"key_dim": 64, "value_dim": 64, "head_k_dim": 32, "head_v_dim": 16}
    arguments |= {"initial_state": given["state"], "ssm_state_indices": given["slots"]}
    arguments |= {"cu_seqlens": given["cu_seqlens"], "core_attn_out": given["out"].view(-1)}
    decay = given["decay"]
    return fused_rearrange_sigmoid_gated_delta_rule(
        decay.a_log, a, b, decay.dt_bias, qkv, use_qk_l2norm_in_kernel=True, **arguments | options
    )


@pytest.mark.parametrize("layout", ["flat", "interleaved"])
def test_qwens_decode(layout):
    mirror, given = twins(call := delta_call([1, 1, 1], padding=True, **QWEN))
    z = normal((3, 4, 16))
    first, z_out = qwens_convolution(given, z, layout)
    out, state = qwens_recurrence(given, *first)
    assert call.faults(mirror) == []
    assert torch.equal(out[0], given["out"]) and state is given["state"]
    assert torch.equal(z_out[:3], z) and not z_out[3:].any()


@pytest.mark.parametrize(("lens", "drafts"), [([1, 1], 0), ([3, 1], 3)])
def test_qwens_recurrence_after_another_convolution(lens, drafts):
    mirror, given = twins(call := delta_call(lens, conv=False, drafts=drafts, **QWEN))
    qkv = torch.cat([given[name].flatten(1) for name in "qkv"], 1)
    qwens_recurrence(given, qkv, given["b"], given["a"], num_accepted_tokens=given.get("accepted"))
    assert call.faults(mirror) == []


@pytest.mark.parametrize(
    ("first", "second", "error", "message"),
    [
        ({"bias": torch.zeros(192)}, {}, NotImplementedError, "bias is a tensor"),
        ({"activation": None}, {}, NotImplementedError, "activation is None"),
        ({"pad_slot_id": 2}, {}, NotImplementedError, "pad_slot_id is 2"),
        ({"conv_state_indices": None}, {}, NotImplementedError, "conv_state_indices is None"),
        ({"qkvz_layout": "split"}, {}, ValueError, "qkvz_layout is 'split'"),
        ({}, {"beta": 2.0}, NotImplementedError, "beta is 2.0"),
        ({}, {"inplace_final_state": False}, NotImplementedError, "inplace_final_state is False"),
        ({}, {"ssm_state_indices": int32([1, 2])}, NotImplementedError, "another tensor than"),
        ({}, {"head_k_dim": 16}, ValueError, "expected the convolution's"),
        ({}, {"core_attn_out": normal((5,))}, ValueError, r"core_attn_out has shape \[5\]"),
    ],
)
def test_qwens_decode_refuses(first, second, error, message):
    _, given = twins(delta_call([1, 1], **QWEN))
    with pytest.raises(error, match=message):
        qwens_recurrence(given, *qwens_convolution(given, normal((2, 4, 16)), **first)[0], **second)


@pytest.mark.parametrize("lens", [[40, 3], [5, 5]])
def test_qwens_prefill(lens):
    """Sequences of one length come as a batch, and others behind two decodes that have been cut off."""
    call = delta_call(lens, size=(32, 16), gates="head", conv=False, norm=None, slots=False)
    call.arguments |= {"b": call["b"].sigmoid(), "sigmoid_beta": False}
    mirror, given = twins(call)
    batch, options = len(lens), {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    if lens[0] != lens[1]:
        batch = 1
        options |= {"cu_seqlens": torch.tensor([0, 1, 2, 42, 45]), "num_decodes": 2, "num_decode_tokens": 2}
    tokens = [given[name].unflatten(0, (batch, -1)) for name in ("q", "k", "v", "out", "a", "b")]
    _, final = chunk_gated_delta_rule_opt_vk(*tokens, initial_state=given["state"], **options)
    assert torch.equal(given["state"], call["state"])
    given["state"].copy_(final)
    assert call.faults(mirror) == []

    with pytest.raises(ValueError, match="initial_state has shape"):
        chunk_gated_delta_rule_opt_vk(*tokens, initial_state=final[:1], **options)
    with pytest.raises(NotImplementedError, match="initial_state_indices"):
        chunk_gated_delta_rule_opt_vk(*tokens, initial_state_indices=int32([1, 0]), **options)


def test_the_output_gate():
    call = output_gate_call()
    assert not call.expectations[0].fault(fused_sigmoid_mul(call["x"], call["gate"]))


def test_the_indexers_cache():
    mirror, given = twins(call := write_index_call(fp8, shuffled=True))
    indexer_k_quant_and_cache(
        given["k"], given["cache"].view(torch.uint8), given["slots"], 128, "ue8m0", True
    )
    assert call.faults(mirror) == []


@pytest.mark.parametrize(("page", "shuffled"), [(1, False), (32, False), (32, True)])
def test_gathering_the_indexers_keys(page, shuffled):
    cache, table = (
        torch.zeros(192 // page, page, 132).to(fp8(0)),
        torch.randperm(192 // page).int().view(3, -1),
    )
    reference.write_index_cache(
        normal((192, 128)) * torch.rand(192, 1), cache, torch.arange(192), shuffled=shuffled
    )
    codes, scales = torch.ones(50, 128).to(fp8(0)), torch.ones(50, 1)
    batch = table, int32([0, 40, 40, 45]), shuffled
    cp_gather_indexer_k_quant_cache(cache, codes, scales.view(torch.uint8), *batch)
    slots = (table[:, :, None] * page + torch.arange(page)).flatten(1)
    expected = read_index_cache(cache, torch.cat([slots[0, :40], slots[2, :5]]), shuffled)
    assert torch.equal(codes.double() * scales, torch.cat([expected, torch.ones(5, 128)]))
    with pytest.raises(ValueError, match=r"dst_scale is torch.float32 \[49, 1\]"):
        cp_gather_indexer_k_quant_cache(cache, codes, scales[1:], *batch)


def assert_logits(call, logits):
    [expected] = call.expectations
    torch.testing.assert_close(logits, expected.value.nan_to_num(-torch.inf).float())


def test_packed_logits():
    call = index_logits_call(fp8, q_lens=[2, 3], page=None)
    keys = call["keys"]
    assert_logits(
        call,
        fp8_mqa_logits(
            call["q"], keys.codes, keys.scales[:, None], call["weights"], call["starts"], call["ends"]
        ),
    )


@pytest.mark.parametrize("by_row", [True, False])
def test_paged_logits_and_their_top_k(by_row):
    call = index_logits_call(fp8, q_lens=2, shuffled=True)
    keys, logits, ends = call["keys"], torch.zeros(call["out"].shape), call["ends"].view(2, 2)
    lengths, cache = ends if by_row else ends[:, 1], keys.codes.view(torch.uint8)[:, :, None]
    q = call["q"].unflatten(0, (2, 2))
    deepgemm_fp8_paged_mqa_logits(
        q, cache, call["weights"], logits, lengths, keys.block_table, logits.shape[1], True, 16
    )
    assert_logits(call, logits)
    chosen = torch.zeros(4, 8, dtype=torch.int32)
    top_k_per_row_decode(logits, 2, lengths, chosen, 4, *logits.stride(), k=8)
    assert torch.equal(chosen, reference.top_keys(logits, call["ends"], 8))


def test_a_prefills_top_k_are_columns():
    call = top_keys_call(lens=[40, 5])
    logits, chosen = call["logits"], torch.zeros(2, 8, dtype=torch.int32)
    values, ranges = torch.zeros(2, 8), (call["starts"], call["ends"])
    top_k_per_row_prefill(logits, *ranges, chosen, values, 2, *logits.stride(), k=8, stable=True)
    assert chosen.tolist() == [
        logits[0, :40].topk(8).indices.sort().values.tolist(),
        [3, 4, 5, 6, 7, -1, -1, -1],
    ]
    assert values.tolist() == [logits[0, chosen[0]].tolist(), logits[1, 3:8].tolist() + [-torch.inf] * 3]
    with pytest.raises(ValueError, match=r"values is torch.float32 \[2, 7\]"):
        top_k_per_row_prefill(logits, *ranges, chosen, values[:, 1:], 2, *logits.stride(), k=8)
