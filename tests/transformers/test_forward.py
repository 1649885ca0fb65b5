"""Calling an accelerated model gives what stock transformers gives, and Tenon does the work."""

import pytest
import torch

import tenon
from tenon._control import count_calls
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.support.work import Work
from tests.transformers.models import (
    LAYERS,
    Trio,
    build,
    calls_by_family,
    padding_mask,
    positions_of,
    stepwise,
    tokens,
)

WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 24}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-gelu-tanh": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3-widest-heads": ("qwen3", {"head_dim": 512}),
    "qwen3-window-biases": ("qwen3", {**WINDOWED, "attention_bias": True}),
}
ORIGINAL = {"original_max_position_embeddings": 32}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "longrope": {"factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, **ORIGINAL},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode_across_a_page_boundary(device, name, dtype):
    kind, settings = MODELS[name]
    ids = tokens(2, 75, device)
    Trio(kind, device, dtype, **settings).check(
        lambda model: stepwise(model, ids, [50, 12, 1, 1, 1, 1, 8, 1])
    )


@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_on_both_sides_of_the_original_length(device, name):
    rope = {"rope_type": name, "rope_theta": 100.0, **ROPES[name]}
    trio = Trio(
        "llama", device, rope_parameters=rope, max_position_embeddings=32 if name == "dynamic" else 128
    )
    ids = tokens(2, 70, device)
    trio.check(lambda model: stepwise(model, ids, [30, 1, 1, 1, 1, 34, 1, 1]))


def test_positions_far_past_the_configured_limit(device):
    ids, positions = tokens(2, 9, device), torch.arange(0, 9000, 1000, device=device)[None]
    Trio("llama", device).check(lambda model: model(ids, position_ids=positions).logits)


@pytest.mark.parametrize("chunks", [[70], [3, 60, 7], [1] * 70], ids=["whole", "chunks", "tokens"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_match_the_same_rows_alone(device, side, chunks):
    trio = Trio("mistral", device, sliding_window=20)
    ids, mask = tokens(4, 70, device), padding_mask([70, 1, 33, 65], device, side)
    logits = stepwise(trio.ours, ids, chunks, mask)
    assert logits.isfinite().all()
    real = mask.bool()
    trio.check_last_logits([logits[b, real[b]] for b in range(4)], [ids[b, real[b]] for b in range(4)])


def test_a_mask_with_holes_and_default_positions(device):
    ids, mask = tokens(3, 40, device), (torch.rand(3, 40) < 0.6).to(device)
    Trio("qwen3", device).check(lambda model: model(ids, attention_mask=mask).logits[mask])


@pytest.mark.parametrize("lengths", [[6, 0], [0, 0]])
def test_rows_of_padding_alone_are_finite(device, lengths):
    mask = padding_mask([6, *lengths], device)[1:]
    logits = stepwise(accelerate(build("llama", device)), tokens(2, 6, device), [4, 1, 1], mask)
    assert logits.isfinite().all()


def test_inputs_embeds_are_read_and_left_alone(device):
    trio = Trio("qwen2", device)
    embeds = torch.randn(2, 12, 64).to(device, torch.bfloat16)
    before = embeds.clone()

    def run(model):
        first = model(inputs_embeds=embeds[:, :11].to(model.dtype))
        last = model(inputs_embeds=embeds[:, 11:].to(model.dtype), **{CACHE_FIELD: first[CACHE_FIELD]})
        return torch.cat([first.logits, last.logits], 1)

    trio.check(run)
    assert torch.equal(embeds, before)


def test_labels_give_the_loss(device):
    trio, ids = Trio("llama", device), tokens(2, 30, device)
    output = trio.ours(ids, labels=ids)
    by_hand = torch.nn.functional.cross_entropy(
        output.logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten()
    )
    torch.testing.assert_close(output.loss, by_hand)
    torch.testing.assert_close(output.loss, trio.exact(ids, labels=ids).loss, rtol=2**-8, atol=0)


@pytest.mark.parametrize("keep", [1, 3, [0, 7, 2]])
def test_logits_to_keep(device, keep):
    ids = tokens(5, 9, device)
    keep = torch.tensor(keep, device=device) if isinstance(keep, list) else keep
    Trio("llama", device).check(lambda model: model(ids, logits_to_keep=keep).logits)


def test_hidden_states_in_prefill_and_decode(device):
    ids, mask = tokens(2, 12, device), padding_mask([12, 5], device)

    def run(model):
        options = {"output_hidden_states": True}
        first = model(ids[:, :11], mask[:, :11], positions_of(mask)[:, :11], **options)
        last = model(ids[:, 11:], mask, positions_of(mask)[:, 11:], first[CACHE_FIELD], **options)
        assert len(first.hidden_states) == LAYERS + 1
        return torch.cat([torch.stack(first.hidden_states), torch.stack(last.hidden_states)], 2)[
            :, mask.bool()
        ]

    Trio("qwen3", device).check(run)


def test_hidden_states_of_chosen_layers_after_stock_has_hooked_the_model(device):
    model, ids = build("llama", device), tokens(1, 5, device)
    assert model(ids, output_hidden_states=[0]).hidden_states[1] is None
    accelerate(model)
    first, second = model(ids, output_hidden_states=[0]).hidden_states
    assert second is None
    assert torch.equal(first, model(ids, output_hidden_states=True).hidden_states[1])


def test_the_forms_of_the_output(device):
    model, ids = accelerate(build("llama", device)), tokens(1, 5, device)
    logits, cache = model(ids, return_dict=False)
    assert cache.get_seq_length() == 5
    uncached = model(ids, use_cache=False)
    assert getattr(uncached, CACHE_FIELD) is None
    assert torch.equal(uncached.logits, logits)
    hidden, _ = model.model(ids, return_dict=False)
    assert torch.equal(model.lm_head(hidden), logits)


def test_grad_modes_can_alternate_on_one_cache(device):
    with torch.inference_mode():
        loaded_in_inference_mode = accelerate(build("llama", device))
    ids = tokens(1, 8, device)
    for model in (accelerate(build("llama", device)), loaded_in_inference_mode):
        cache, logits = None, []
        for column, mode in enumerate([torch.inference_mode, torch.enable_grad, torch.no_grad] * 2):
            with mode():
                output = model(ids[:, column : column + 1], **{CACHE_FIELD: cache})
            assert not output.logits.requires_grad
            assert output.logits.is_inference() == (mode is torch.inference_mode)
            cache = output[CACHE_FIELD]
            logits.append(output.logits)
        assert torch.equal(torch.cat(logits, 1), stepwise(model, ids[:, :6], [1] * 6))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("columns", [1, 9])
def test_tenon_does_the_work_in_eight_calls_a_layer(device, kind, columns):
    model, ids = accelerate(build(kind, device)), tokens(2, 9, device)
    cache = model(ids)[CACHE_FIELD]
    with tenon.check_indices(), count_calls() as counts, Work() as log:  # Checking rules out a graph.
        model(ids[:, :columns], **{CACHE_FIELD: cache})
    per_layer = {"rope": LAYERS, "attention": LAYERS}
    assert calls_by_family(counts) == {"norm": 2 * LAYERS + 1, "linear": 4 * LAYERS + 1, **per_layer}
    maths = ("mm", "matmul", "linear", "attention", "softmax", "sqrt", "silu")
    assert [name for name in log.names if name.startswith("aten") and any(m in name for m in maths)] == []
