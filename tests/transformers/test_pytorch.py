"""PyTorch's own tools work on an accelerated model, or say why they cannot."""

import copy

import pytest
import safetensors.torch
import torch
from torch.utils.flop_counter import FlopCounterMode

from tenon.transformers import accelerate
from tests.transformers.models import build, logits_of, tokens


@pytest.mark.parametrize(("kind", "tied"), [("qwen2", True), ("deepseek_v3", False), ("llama4_text", False)])
def test_safetensors_saves_and_loads_the_model(device, tmp_path, kind, tied):
    model, stock, other = (build(kind, device, seed=seed, tie_word_embeddings=tied) for seed in range(3))
    safetensors.torch.save_model(accelerate(model), tmp_path / "weights")
    for target in (stock, accelerate(other)):
        safetensors.torch.load_model(target, tmp_path / "weights")
        assert torch.equal(logits_of(accelerate(target)), logits_of(model))


def test_a_state_dict_is_the_weights_themselves(device):
    model = accelerate(build("qwen2", device))
    attention = model.model.layers[0].self_attn
    entry = attention.state_dict()["k_proj.weight"]
    assert (entry.data_ptr(), entry.untyped_storage().nbytes()) == (attention.k_proj.weight.data_ptr(), 4096)
    assert attention.state_dict(keep_vars=True)["k_proj.weight"] is attention.k_proj.weight
    want = entry.clone()
    del model, attention
    assert torch.equal(entry, want)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_compiling_leaves_the_layers_to_tenon(device):
    model, ids = accelerate(build("llama", device)), tokens(2, 5, device)
    want = model(ids, use_cache=False).logits, model.generate(ids, max_new_tokens=3, num_beams=2)
    torch.compiler.reset()
    with pytest.raises(Exception, match="Tenon's layers page their cache"):
        torch.compile(model, backend="eager", fullgraph=True)(ids)
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="eager")(ids, use_cache=False).logits, want[0])
    model.compile(backend="eager")
    assert torch.equal(model.generate(ids, max_new_tokens=3, num_beams=2), want[1])


def test_exporting_is_refused():
    with pytest.raises(ValueError, match="being traced or exported"):
        torch.export.export(accelerate(build("llama")), (tokens(1, 3, "cpu"),), strict=False)


@pytest.mark.parametrize("context", ["autocast", "flop counter"])
def test_a_context_changes_nothing(device, context):
    model, ids = accelerate(build("deepseek_v3", device)), tokens(2, 5, device)
    want = model(ids).logits
    with (
        torch.autocast(device.type, torch.float16)
        if context == "autocast"
        else FlopCounterMode(display=False)
    ):
        assert torch.equal(model(ids).logits, want)


def test_shared_memory_stays_shared():
    model = accelerate(build("llama"))
    want = logits_of(model)
    assert torch.equal(logits_of(model.share_memory()), want)
    assert all(parameter.is_shared() for parameter in model.parameters())


@pytest.mark.parametrize("part", ["", "model", "lm_head"])
def test_a_gradient_through_the_model_is_an_error_and_not_zero(device, part):
    model = accelerate(build("llama", device))
    x = torch.randn(1, 3, 64).to(device, model.dtype).requires_grad_()
    with torch.enable_grad():
        out = model.lm_head(x) if part == "lm_head" else model.get_submodule(part)(inputs_embeds=x)[0]
        with pytest.raises(RuntimeError, match="autograd needs its gradient, expected inference only"):
            (out.sum() + x.sum()).backward()


def test_a_shallow_copy_needs_its_original():
    model, ids = accelerate(build("llama")), tokens(1, 3, "cpu")
    twin = copy.copy(model)
    assert torch.equal(twin.generate(ids, max_new_tokens=2), model.generate(ids, max_new_tokens=2))
    del model
    with pytest.raises(ReferenceError, match="outlive any shallow copy"):
        twin.generate(ids, max_new_tokens=2)
