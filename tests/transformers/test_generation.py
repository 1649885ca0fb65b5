"""`model.generate` in each mode. Near-ties make tokens differ, so the logits of each step are judged."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import tenon
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.transformers.models import LAYERS, Trio, build, interrupt, logits_of, padding_mask, tokens

NEW = 10
RECORD = {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


def check_steps(trio, output, mask=None):
    """The logits behind each new token must be the model's logits for the tokens before it."""
    logits = torch.stack(output.logits, 1)
    if "beam_indices" in output:
        logits = logits[output.beam_indices.long(), torch.arange(NEW, device=logits.device)]
    sequences = list(output.sequences[:, :-1])
    if mask is not None:
        padding = (mask == 0).sum(1).repeat_interleave(len(sequences) // len(mask))
        sequences = [row[skip:] for row, skip in zip(sequences, padding.tolist(), strict=True)]
    trio.check_last_logits(logits, sequences)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"prefill_chunk_size": 20},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 3, "output_scores": True},
    ],
    ids=["greedy", "no-cache", "chunked", "sampling", "beams"],
)
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_left_padded_batch(device, kind, options):
    trio, ids, mask = Trio(kind, device), tokens(3, 61, device), padding_mask([61, 2, 58], device)
    output = trio.ours.generate(ids, attention_mask=mask, **RECORD, **options)
    assert output.sequences.shape == (3 * options.get("num_return_sequences", 1), 61 + NEW)
    check_steps(trio, output, mask)


def test_rows_stop_at_the_end_token(device):
    model, ids = accelerate(build("llama", device)), tokens(2, 5, device)
    free = model.generate(ids, max_new_tokens=NEW)[:, 5:].tolist()
    end = free[0][3]
    mask = torch.ones_like(ids)
    stopped = model.generate(ids, attention_mask=mask, max_new_tokens=NEW, eos_token_id=end, pad_token_id=end)
    for row, want in zip(stopped[:, 5:].tolist(), free, strict=True):
        length = want.index(end) if end in want else NEW
        assert row == want[:length] + [end] * (len(row) - length)


def test_from_inputs_embeds(device):
    model, ids = accelerate(build("qwen2", device)), tokens(2, 7, device)
    from_embeds = model.generate(inputs_embeds=model.model.embed_tokens(ids), max_new_tokens=NEW)
    assert torch.equal(from_embeds, model.generate(ids, max_new_tokens=NEW)[:, 7:])


def test_continuing_from_a_returned_cache(device):
    trio, ids, mask = (
        Trio("mistral", device, sliding_window=9),
        tokens(2, 50, device),
        padding_mask([50, 4], device),
    )
    first = trio.ours.generate(ids, attention_mask=mask, **RECORD)
    ids = torch.cat([first.sequences, tokens(2, 6, device)], 1)
    mask = torch.nn.functional.pad(mask, (0, NEW + 6), value=1)
    second = trio.ours.generate(ids, attention_mask=mask, **{CACHE_FIELD: first[CACHE_FIELD]}, **RECORD)
    check_steps(trio, second, mask)


def test_copies_of_the_callers_prompt_cache(device):
    trio, prefix, cache = Trio("llama", device), tokens(1, 70, device), DynamicCache()
    trio.ours(prefix, **{CACHE_FIELD: cache})
    for _ in range(2):
        ids = torch.cat([prefix, tokens(1, 4, device)], 1)
        mask = torch.ones_like(ids)
        output = trio.ours.generate(ids, attention_mask=mask, **{CACHE_FIELD: copy.deepcopy(cache)}, **RECORD)
        check_steps(trio, output)
    assert cache.get_seq_length() == 70


@pytest.mark.parametrize("drafts", ["lookup", "stock", "accelerated"])
def test_rejected_drafts_are_cropped(device, drafts):
    trio = Trio("llama", device)
    ids = torch.randperm(101).to(device)[None]  # Whatever token comes next, the lookup has a draft.
    options = {"prompt_lookup_num_tokens": 4}
    if drafts != "lookup":
        assistant = build("llama", device, seed=1)
        options = {"assistant_model": accelerate(assistant) if drafts == "accelerated" else assistant}
        assistant.generation_config.assistant_confidence_threshold = 0
    fed = []
    trio.ours.model.embed_tokens.register_forward_hook(lambda _, args, __: fed.append(args[0].numel()))
    output = trio.ours.generate(ids, attention_mask=torch.ones_like(ids), **RECORD, **options)
    assert sum(fed) > output[CACHE_FIELD].get_seq_length() == 101 + NEW - 1
    check_steps(trio, output)


def test_an_early_exit_drafts_with_the_first_layers(device, captures):
    trio, ids, depths = Trio("llama", device), tokens(1, 9, device), set()
    trio.ours.model.register_forward_hook(lambda *call: depths.add(len(call[2][CACHE_FIELD].layers)))
    check_steps(trio, trio.ours.generate(ids, assistant_early_exit=1, **RECORD))
    assert depths == {1, LAYERS}
    assert 1 <= len(captures) <= 2  # At most one for each depth
    assert trio.ours.config.num_hidden_layers == LAYERS


def test_a_refused_or_interrupted_draft_leaves_every_layer(device, monkeypatch):
    model, ids = accelerate(build("llama", device)), tokens(1, 9, device)
    want = logits_of(model)
    with pytest.raises(ValueError, match="output_attentions is set"):
        model.generate(ids, assistant_early_exit=1, output_attentions=True, **RECORD)
    assert torch.equal(logits_of(model), want)
    interrupt(monkeypatch, tenon, "paged_attention", after=0)
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, assistant_early_exit=1, **RECORD)
    assert torch.equal(logits_of(model), want)


def test_a_right_padded_batch_is_refused(device):
    model, mask = accelerate(build("llama", device)), padding_mask([5, 3], device, side="right")
    with pytest.raises(ValueError, match=r"row 1 of attention_mask ends in padding.*padding_side='left'"):
        model.generate(tokens(2, 5, device), attention_mask=mask, **RECORD)


def test_threads_share_a_model(device):
    model = accelerate(build("llama", device))
    prompts = [tokens(2, length, device) for length in (5, 60, 200, 240)]

    def answer(ids):
        return model.generate(ids, max_new_tokens=NEW).tolist()

    with ThreadPoolExecutor(len(prompts)) as threads:
        together = list(threads.map(answer, prompts))
    assert together == [answer(ids) for ids in prompts]
