"""Sparse MLA's parts that an engine on a CPU does not reach: padded batches, and the indexer for CUDA."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tenon
from tenon._testing.memory import int32, normal
from tenon.vllm import _indexer
from tenon.vllm._token_map import TokenMap

FP8 = torch.float8_e4m3fn
PAGE, TOP, UNTOUCHED = 16, 8, -7


def batch(queries, lengths, padding=0):
    return SimpleNamespace(
        num_actual_tokens=sum(queries) + padding,
        max_query_len=max(queries),
        seq_lens=int32(lengths),
        query_start_loc=int32([0, *queries]).cumsum(0, dtype=torch.int32),
    )


@pytest.mark.parametrize(
    ("step", "sequences", "ends"),
    [
        (batch([1, 1, 0], [9, 4, 0], 1), [0, 1, 2], [9, 4, 0]),
        (batch([1, 3, 2], [9, 3, 7]), [0, 1, 1, 1, 2, 2], [9, 1, 2, 3, 6, 7]),
        (batch([2, 0, 1], [5, 0, 6], 2), [0, 0, 2, 2, 2], [4, 5, 6, 0, 0]),
        (batch([2, 2], [5, 0]), [0, 0, 1, 1], [4, 5, 0, 0]),
    ],
)
def test_each_token_gets_its_sequence_and_its_keys(config, step, sequences, ends):
    assert [each.tolist() for each in TokenMap(config, "cpu")(step)] == [sequences, ends]


def test_a_captured_graph_would_see_the_next_steps_tokens(config):
    tokens_of = TokenMap(config, "cpu")
    captured = tokens_of(batch([2, 2], [2, 2]))
    tokens_of(batch([2, 2], [9, 5]))
    assert captured.ends.tolist() == [8, 9, 4, 5]


@pytest.fixture
def context(monkeypatch):
    context = SimpleNamespace(no_compile_layers={"index": SimpleNamespace()})
    monkeypatch.setattr(_indexer, "get_forward_context", lambda: context)
    return context


@pytest.mark.parametrize(("dense_name", "is_dense", "count"), [("mla", 0, 4), ("mla", 1, 1), ("", 1, 4)])
def test_keys_are_chosen_for_the_tokens_that_read_them(config, context, dense_name, is_dense, count):
    """One decode and a prompt. A draft layer has no dense name, and its prompts need keys all the same."""
    cache = torch.zeros(4, PAGE, 132, dtype=FP8)
    tenon.write_index_cache(normal((4 * PAGE, 128)), cache, torch.arange(4 * PAGE))
    table, tokens = int32([[3, 0, 0], [2, 1, 0]]), TokenMap(config, "cpu")(batch([1, 3], [12, 30]))
    attention = SimpleNamespace(
        indexer=mock.Mock(topk_tokens=TOP),
        topk_indices_buffer=torch.full((6, TOP), UNTOUCHED, dtype=torch.int32),
        layer_name="mla",
        _dense_mha_metadata_layer_name=dense_name,
        _use_sparse_mha=lambda step: is_dense,
    )
    context.no_compile_layers["index"] = SimpleNamespace(
        tenon_attention=attention, kv_cache=cache.view(torch.uint8)
    )
    context.attn_metadata = {
        "index": _indexer.TenonIndexerMetadata(tokens, table, None, 2),
        "mla": SimpleNamespace(num_decode_tokens=1),
    }
    q, weights = normal((4, 2, 128)).to(FP8), torch.rand(4, 2)
    chosen = _indexer._choose(None, None, "index", cache, q, None, None, weights, skip_k_cache_insert=True)
    expected = tenon.select_keys(
        q, weights, tenon.IndexKeys(cache, table, tokens.sequences), tokens.ends, TOP
    )
    assert torch.equal(chosen[:count], expected[:count])
    assert (chosen[count:] == UNTOUCHED).all()


def test_an_indexer_that_was_not_taken_keeps_vllms_function(context):
    stock, arguments = mock.Mock(), (0, "index", 2, 3, 4, 5, 6, 7)
    assert _indexer._choose(stock, *arguments, use_pcp=True) is stock.return_value
    stock.assert_called_once_with(*arguments, use_pcp=True)
