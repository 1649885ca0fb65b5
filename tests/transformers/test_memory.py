"""The pages of a cache go when the cache does, however that comes about."""

import pytest
import torch

import tenon
from tenon.transformers import _pages, accelerate
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._pages import PAGE, Pool, Sequences
from tests.transformers.models import LAYERS, build, interrupt, pool_of, tokens


@pytest.fixture
def model(device, no_collector):
    return accelerate(build("llama", device))


def pool_bytes(model):
    return sum(tensor.untyped_storage().nbytes() for layer in pool_of(model).layers for tensor in layer)


def test_a_call_without_a_cache_holds_one_layer_and_keeps_none(model, monkeypatch):
    attend, keys = tenon.paged_attention, []
    monkeypatch.setattr(
        tenon, "paged_attention", lambda *args, **kwargs: (keys.append(args[1].k), attend(*args, **kwargs))
    )
    model(tokens(4, 256, model.device), use_cache=False)
    assert len(keys) == LAYERS and keys[0] is keys[1]
    assert pool_bytes(model) == 0


@pytest.mark.parametrize("end", ["delete", "reset"])
def test_the_memory_goes_with_the_last_cache(model, end):
    caches = [model(tokens(2, 70, model.device))[CACHE_FIELD] for _ in range(2)]
    for index in range(2):
        assert pool_bytes(model) > 0
        if end == "reset":
            caches[index].reset()
        else:
            caches[index] = None
    assert pool_bytes(model) == 0


def test_cropped_pages_serve_another_cache(model):
    ids, logits = tokens(4, 4 * PAGE, model.device), []
    for _ in range(2):
        cache, size = model(ids)[CACHE_FIELD], pool_bytes(model)
        cache.crop(-3 * PAGE)
        if not logits:
            model(tokens(4, 3 * PAGE, model.device))
            assert pool_bytes(model) == size
        logits.append(model(ids[:, :1], **{CACHE_FIELD: cache}).logits)
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [(Pool, "take", 0), (Pool, "take", 2), (Pool, "copy", 1), (Pool, "_resize", 0), (Sequences, "commit", 2)],
)
def test_ctrl_c_in_beam_search_leaks_no_page(model, monkeypatch, owner, name, after):
    bystander, ids = model(tokens(1, 3, model.device))[CACHE_FIELD], tokens(1, 5 * PAGE, model.device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, owner, name, after)
        model.generate(ids, num_beams=3, max_new_tokens=6)
    pool = pool_of(model)
    blocks = pool.blocks
    assert len(set(pool.take(blocks - 1))) == blocks - 1 == pool.blocks - 1
    del bystander
    assert len(pool._free) == pool.blocks


def test_graphs_keep_only_a_pool_that_is_small_or_well_used(model, captures, monkeypatch):
    large, small = tokens(40, 3, model.device), tokens(1, 3, model.device)
    for ids in (large, small, large):
        model.generate(ids, max_new_tokens=2)
    monkeypatch.setattr(_pages, "_SMALL_POOL", 0)
    model.generate(large, max_new_tokens=2)
    assert captures == [40, 1] and pool_bytes(model) > 0
    want = model.generate(small, max_new_tokens=2)
    assert pool_bytes(model) == 0
    assert torch.equal(model.generate(small, max_new_tokens=2), want)
    assert captures == [40, 1, 1]
