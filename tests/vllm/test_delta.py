"""Kimi's delta attention: one layer's step on vLLM's metadata, with drafts and checkpoints."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from tenon._testing.delta import delta_call
from tenon._testing.memory import Mirror
from tenon.vllm import _delta

KIMI = {"heads": (2, 2), "size": (32, 32), "gates": "bounded", "norm": "sigmoid"}
NO_ROWS = dict.fromkeys(
    (f"num_{kind}{what}" for kind in ("prefill", "decode", "spec_decode") for what in ("s", "_tokens")), 0
)


@pytest.fixture
def step(monkeypatch):
    """Run the layer whose weights and states the call's arguments are, with two rows of padding."""

    def run(given, checkpoint=None, **fields):
        batch = GDNAttentionMetadata(**NO_ROWS | fields, num_actual_tokens=len(given["q"]))
        batch.checkpoint = checkpoint
        monkeypatch.setattr(
            _delta, "get_forward_context", lambda: SimpleNamespace(attn_metadata={"kda": batch})
        )
        conv, decay, norm = given["conv"], given["decay"], given["norm"]
        layer = SimpleNamespace(
            prefix="kda",
            kv_cache=(conv.state, given["state"]),
            conv1d=SimpleNamespace(weight=conv.weight[:, None]),
            A_log=decay.a_log,
            dt_bias=decay.dt_bias.flatten(),
            gate_lower_bound=decay.lower_bound,
            o_norm=norm,
        )
        rows = (
            torch.cat([given[name].flatten(1) for name in "qkv"], 1),
            given["a"],
            norm.gate,
            given["b"],
            given["out"],
        )
        mixed, g1, g2, beta, out = (torch.cat([x, torch.full_like(x[:2], torch.nan)]) for x in rows)
        _delta._attend_as_kimi(layer, mixed, g1[None], g2, beta[None], out[None])
        given["out"].copy_(out[:-2])

    return run


def test_decodes(step):
    call, mirror = delta_call([1] * 4, padding=True, **KIMI), Mirror("cpu")
    step(mirror(call.arguments), num_decodes=4, non_spec_state_indices_tensor=mirror(call["slots"]))
    assert call.faults(mirror) == []


def test_prompts_with_checkpoints(step):
    call, mirror = delta_call([1, 70, 33], fresh=True, checkpoints=True, **KIMI), Mirror("cpu")
    offsets, slots = call["checkpoints"]
    step(
        mirror(call.arguments),
        SimpleNamespace(checkpoint_offsets=offsets, state_indices=slots.long()),
        num_decodes=1,
        num_prefills=2,
        non_spec_state_indices_tensor=call["slots"],
        non_spec_query_start_loc=call["cu_seqlens"],
        has_initial_state=call["has_state"].bool(),
    )
    assert call.faults(mirror) == []


def test_drafts_between_decodes(step):
    """A draft of one token, after one that was accepted, is a decode."""
    call, mirror = delta_call([1, 3, 1], drafts=3, **KIMI), Mirror("cpu")
    call["accepted"][::2] = 1
    call["state"].normal_()
    step(
        mirror(call.arguments),
        num_decodes=2,
        num_decode_tokens=2,
        num_spec_decodes=1,
        spec_token_indx=torch.tensor([1, 2, 3]),
        non_spec_token_indx=torch.tensor([0, 4]),
        spec_state_indices_tensor=call["slots"][1:2],
        non_spec_state_indices_tensor=call["slots"][::2, 0],
        spec_query_start_loc=torch.tensor([0, 3], dtype=torch.int32),
        num_accepted_tokens=call["accepted"][1:2],
    )
    assert call.faults(mirror) == []
