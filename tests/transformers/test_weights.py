"""An accelerated model is still a transformers model: it saves, loads, copies, moves and dies like one."""

import copy
import pickle
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from tenon._control import count_calls
from tenon.transformers import _forward, accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.transformers.models import LAYERS, VOCAB, build, logits_of, tokens


def tenon_calls(model):
    with count_calls() as counts:
        model(tokens(1, 3, model.device))
    return sum(count for count, _ in counts.values())


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_fused_weights_are_the_models_own(device):
    model = build("qwen2", device)
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    assert accelerate(accelerate(model)) is model
    assert_same_weights(model, stock)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in parameters}
    assert sum(storages.values()) == sum(p.nbytes for p in parameters)
    assert len(storages) == len(parameters) - LAYERS * 5  # q, k, v and their biases; gate and up


@pytest.mark.parametrize("assign", [False, True])
def test_loading_other_weights(device, assign):
    model, other = accelerate(build("qwen2", device)), build("qwen2", device, seed=1)
    logits_of(model)
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert torch.equal(logits_of(model), logits_of(accelerate(other)))


@pytest.mark.parametrize("tied", [False, True])
def test_saving_and_accelerating_what_was_saved(device, tmp_path, tied):
    stock = build("qwen2", device, tie_word_embeddings=tied)
    model = accelerate(copy.deepcopy(stock))
    model.save_pretrained(tmp_path)
    loaded = accelerate(AutoModelForCausalLM.from_pretrained(tmp_path).to(device))
    assert_same_weights(loaded, stock)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert torch.equal(logits_of(loaded), logits_of(model))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_is_accelerated_and_independent(device, duplicate):
    model = accelerate(build("qwen3", device))
    want, twin = logits_of(model), duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert torch.equal(logits_of(twin), want)
    assert tenon_calls(twin) == 8 * LAYERS + 2


def test_moving_and_converting_afterwards(device):
    model = accelerate(build("llama"))
    cache = model(tokens(1, 3, "cpu"))[CACHE_FIELD]
    model.to("cpu")(tokens(1, 1, "cpu"), **{CACHE_FIELD: cache})
    decoder = weakref.ref(_forward.prepare(model.model))
    model.to(device, torch.float16)
    assert decoder() is None
    assert torch.equal(logits_of(model), logits_of(accelerate(build("llama").to(device, torch.float16))))
    with pytest.raises(ValueError, match="before this one was moved"):
        model(tokens(1, 1, device), **{CACHE_FIELD: cache})


def test_resizing_the_vocabulary(device):
    model = accelerate(build("llama", device))
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert logits_of(model).shape[-1] == VOCAB + 3
    assert tenon_calls(model) == 8 * LAYERS + 2


@pytest.mark.usefixtures("no_collector")
def test_deleting_the_model_frees_it_without_a_collection(device):
    model = accelerate(build("llama", device))
    logits_of(model)
    decoder = _forward.prepare(model.model)
    parts = [weakref.ref(part) for part in (model.model, model.lm_head, decoder, decoder.pool)]
    del model, decoder
    assert [part() for part in parts] == [None] * 4
