"""The paged cache and the decode graphs. On the CPU, a recording of the operators stands in for a graph."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import tenon
from tenon._control import count_calls
from tenon.transformers import _graphs, _padding, _pages, accelerate
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._pages import PAGE
from tests.transformers.models import Trio, build, padding_mask, pool_of, positions_of, stepwise, tokens


class Conversation:
    """Feeds one batch to a model piece by piece, and keeps the logits."""

    def __init__(self, trio, ids, prefill):
        self.trio, self.ids = trio, ids
        output = trio.ours(ids[:, :prefill])
        self.cache, self.logits = output[CACHE_FIELD], [output.logits]

    def decode(self, steps=1):
        for _ in range(steps):
            column = self.cache.get_seq_length()
            self.logits.append(
                self.trio.ours(self.ids[:, column : column + 1], **{CACHE_FIELD: self.cache}).logits
            )

    def check(self):
        ids = self.ids[:, : self.cache.get_seq_length()]
        self.trio.check_last_logits(torch.cat(self.logits[1:], 1), ids)


def test_a_graph_is_captured_once_for_each_batch_size(device, captures):
    model = accelerate(build("qwen3", device))
    prompts = [tokens(batch, length, device) for batch, length in [(1, 5), (3, 60), (1, 120), (3, 7)]]
    first = [model.generate(ids, max_new_tokens=12).tolist() for ids in prompts]
    assert first == [model.generate(ids, max_new_tokens=12).tolist() for ids in prompts]
    assert captures == [1, 3]


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-tensor", "fp8-block"])
def test_a_quantised_model_replays_what_it_runs_without_a_graph(device, captures, scheme):
    model = accelerate(build("qwen2", device, hidden_size=192, num_attention_heads=6), quantize=scheme)
    ids, chunks = tokens(2, 12, device), [7] + [1] * 5
    with tenon.check_indices():  # Checking rules out a graph.
        want = stepwise(model, ids, chunks)
    assert captures == []
    assert torch.equal(stepwise(model, ids, chunks), want)
    assert captures == [2]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"quantize": "fp8-tensor"}),
        ("qwen3_moe", {"quantize": "mxfp4"}),
        ("deepseek_v2", {}),
        ("deepseek_v3", {"quantize": "fp8-block", "kv_cache": "fp8"}),
        ("llama4_text", {}),
    ],
)
def test_replays_follow_the_routing_the_padding_and_the_chunks(device, captures, monkeypatch, kind, options):
    monkeypatch.setattr(_graphs, "_NARROWEST_TABLE", 1)  # A wider table may split the keys another way.
    settings = {"floor_scale": 4} if kind == "llama4_text" else {}
    model = accelerate(build(kind, device, **settings), **options)
    ids, mask, chunks = tokens(2, 70, device), padding_mask([70, 67], device), [61] + [1] * 9
    mask[1, 65] = 0
    with tenon.check_indices():
        want = stepwise(model, ids, chunks, mask)
    got = stepwise(model, ids, chunks, mask)
    assert captures == [2, 2]
    assert got.isfinite().all()
    assert torch.equal(got, want)


def test_replays_follow_the_mask(device, captures):
    ids, mask = tokens(3, 80, device), (torch.rand(3, 80) < 0.9).to(device)
    Trio("qwen3", device).check(lambda model: stepwise(model, ids, [60] + [1] * 20, mask)[mask])
    assert captures == [3]


def test_two_caches_take_turns_on_one_graph_while_the_pool_grows(device, captures):
    trio = Trio("llama", device)
    talks = [Conversation(trio, tokens(2, 140, device), prefill) for prefill in (PAGE - 3, 2 * PAGE - 9)]
    for turn in range(12):
        if turn == 6:
            stale = [tensor for layer in pool_of(trio.ours).layers for tensor in layer]
            trio.ours(tokens(20, 3, device))
            with torch.inference_mode():
                for tensor in stale:
                    tensor.fill_(torch.nan)
        for talk in talks:
            talk.decode()
    for talk in talks:
        talk.check()
    assert captures == [2, 2]


def test_the_pool_grows_in_the_middle_of_decoding(device, captures):
    talk = Conversation(Trio("llama", device), tokens(16, 70, device), PAGE - 2)
    talk.decode(6)
    talk.check()
    assert captures == [16, 16]


def test_a_longer_context_gets_a_wider_graph_and_old_graphs_go(device, captures, monkeypatch):
    monkeypatch.setattr(_graphs, "_NARROWEST_TABLE", 1)
    monkeypatch.setattr(_graphs, "_MOST_GRAPHS", 1)
    trio = Trio("llama", device)
    for _ in range(2):
        talk = Conversation(trio, tokens(2, 70, device), PAGE - 2)
        talk.decode(6)
        talk.check()
    assert captures == [2] * 4


def test_a_replay_leaves_earlier_outputs_alone(device, captures):
    model, ids = accelerate(build("llama", device)), tokens(1, 6, device)
    cache = model(ids[:, :4])[CACHE_FIELD]
    first = model.model(ids[:, 4:5], **{CACHE_FIELD: cache}).last_hidden_state
    kept = first.clone()
    model(ids[:, 5:], **{CACHE_FIELD: cache})
    assert torch.equal(first, kept)


def test_steered_calls_run_without_a_graph(device, captures):
    talk = Conversation(Trio("llama", device), tokens(2, 20, device), 10)
    with tenon.check_indices():
        talk.decode(5)
    talk.check()
    assert captures == []


def test_a_gpu_step_neither_synchronises_nor_calls_each_kernel(device):
    if device.type != "cuda":
        pytest.skip("only a GPU has graphs")
    model, ids, mask = (
        accelerate(build("qwen3", device)),
        tokens(2, 70, device),
        padding_mask([70, 20], device),
    )
    positions, cache = positions_of(mask), None

    def feed(start, end):
        return model(ids[:, start:end], mask[:, :end], positions[:, start:end], cache)[CACHE_FIELD]

    cache = feed(0, 60)
    feed(60, 61)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with count_calls() as counts:
            for column in range(61, 70):
                feed(column, column + 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(count for count, _ in counts.values()) == 9  # Only lm_head is outside the graph.


def test_padding_takes_no_pages_and_dead_caches_return_theirs(device):
    model = accelerate(build("llama", device))
    pool, mask = pool_of(model), padding_mask([3 * PAGE, 1, PAGE + 1], device)
    ids = tokens(3, 3 * PAGE, device)
    cache = model(ids, attention_mask=mask)[CACHE_FIELD]
    assert pool.blocks - len(pool._free) == 3 + 1 + 2
    del cache
    model.generate(ids, attention_mask=mask, num_beams=3, max_new_tokens=5)
    assert sorted(pool._free) == list(range(pool.blocks))


def test_selecting_repeating_and_copying_rows(device, captures):
    talk = Conversation(Trio("llama", device), tokens(3, 80, device), PAGE + 2)
    talk.cache.batch_select_indices(torch.tensor([2, 0]))
    talk.cache.batch_repeat_interleave(2)
    talk.ids = torch.cat([talk.ids[[2, 2, 0, 0], : PAGE + 2], tokens(4, 8, device)], 1)
    twin = copy.copy(talk)
    twin.cache, twin.logits = copy.deepcopy(talk.cache), list(talk.logits)
    twin.ids = torch.cat([talk.ids[:, : PAGE + 2], tokens(4, 8, device)], 1)
    for _ in range(4):
        talk.decode()
        twin.decode()
    talk.check()
    twin.check()


def test_cropping_padding_away_leaves_room_for_real_tokens(device, captures):
    trio, ids = Trio("llama", device), tokens(2, PAGE + 8, device)
    mask = padding_mask([PAGE + 8, PAGE - 2], device, side="right")
    talk = Conversation(trio, ids, 1)
    talk.cache.reset()
    trio.ours(ids, attention_mask=mask, **{CACHE_FIELD: talk.cache})
    talk.cache.crop(-12)
    assert talk.cache.get_seq_length() == PAGE - 4
    talk.decode(12)
    talk.check()


def test_pages_cannot_be_read_as_a_stock_cache(device):
    stock, ids = build("llama", device), tokens(1, 4, device)
    cache = accelerate(copy.deepcopy(stock))(ids)[CACHE_FIELD]
    with pytest.raises(ValueError, match="in Tenon's pages"):
        stock(ids, **{CACHE_FIELD: cache})
    with pytest.raises(ValueError, match="in Tenon's pages"):
        cache.layers[0].keys  # noqa: B018
    with pytest.raises(TypeError, match="cannot be saved"):
        pickle.dumps(cache)


@pytest.mark.parametrize("change", ["hide", "reveal", "omit"])
def test_a_step_that_cannot_wait_gives_nan_for_a_changed_mask_and_then_refuses(
    device, captures, monkeypatch, change
):
    monkeypatch.setattr(_padding, "reading_waits", lambda _: True)
    model, ids = accelerate(build("llama", device)), tokens(2, 8, device)
    mask, cache = padding_mask([8, 6], device), DynamicCache()
    assert stepwise(model, ids[:, :6], [4, 1, 1], mask, cache).isfinite().all()
    changed = mask[:, :7].clone()
    changed[1, 3 if change == "hide" else 1] ^= 1
    logits = model(ids[:, 6:7], None if change == "omit" else changed, **{CACHE_FIELD: cache}).logits
    assert logits.isnan().all()
    with pytest.raises(ValueError, match="attention_mask changed in columns already cached"):
        model(ids[:, 7:], mask, **{CACHE_FIELD: cache})
    cache.reset()
    assert stepwise(model, ids, [7, 1], mask, cache).isfinite().all()


def test_generate_refuses_a_changed_mask_before_its_first_step(device, monkeypatch):
    monkeypatch.setattr(_padding, "reading_waits", lambda _: True)
    model, ids = accelerate(build("llama", device)), tokens(2, 5, device)
    cache = model(ids[:, :4], padding_mask([4, 2], device))[CACHE_FIELD]
    for mask in (padding_mask([5, 4], device), torch.ones_like(ids)):
        with pytest.raises(ValueError, match="in the 4 columns already cached"):
            model.generate(ids, attention_mask=mask, max_new_tokens=2, **{CACHE_FIELD: cache})
    assert cache.get_seq_length() == 4


def test_a_turn_on_another_stream_waits_for_the_last(monkeypatch):
    pool, first, second = pool_of(accelerate(build("llama"))), mock.Mock(), mock.Mock()
    for stream in (first, first, second, second):
        monkeypatch.setattr(_pages, "_current_stream", lambda _, stream=stream: stream)
        with pool.turn():
            pass
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_once_with(first)


def test_two_streams_share_a_model(device):
    if device.type != "cuda":
        pytest.skip("only a GPU has streams")
    trio = Trio("llama", device)
    talks = [Conversation(trio, tokens(8, 80, device), PAGE - 4) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in talks]
    torch.cuda.synchronize()
    for _ in range(12):
        for talk, stream in zip(talks, streams, strict=True):
            with torch.cuda.stream(stream):
                talk.decode()
    torch.cuda.synchronize()
    for talk in talks:
        talk.check()
