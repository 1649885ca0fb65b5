"""Models with linear attention: transformers' own decoders, with Tenon's operators in their hooks."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tenon
from tenon.transformers import accelerate, load

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
    pytest.skip("older releases of transformers lack hooks for each layer", allow_module_level=True)

COMMON = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GDN = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
# Every token uses every expert, so that no near-tie in routing parts the models.
MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "qwen3_5_text": GDN,
    "qwen3_5_moe_text": GDN | MOE,
    "qwen3_next": GDN | MOE,
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 32, "mlp_layer_types": ["dense"] * 3},
}


def build(kind="qwen3_5_text", device="cpu", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # By default, most heads forget within a token.
            parameter.data.uniform_(-4, -1)
        elif name.endswith(("linear_attn.norm.weight", "o_norm.weight")):
            parameter.data.uniform_(0.5, 1.5)
    return model.to(device)


@pytest.fixture
def calls(monkeypatch):
    """Gets the name of each operator that runs."""
    names = []

    def counted(operator, *args, **kwargs):
        names.append(operator.__name__)
        return operator(*args, **kwargs)

    for operator in (tenon.gated_delta_rule, tenon.gated_rms_norm):
        monkeypatch.setattr(tenon, operator.__name__, functools.partial(counted, operator))
    return names


def in_steps(model, ids, mask, steps):
    """Return the logits of the tokens that are not padding."""
    cache, logits, end = transformers.DynamicCache(config=model.config), [], 0
    positions = (mask.cumsum(1) - 1).clamp(0)
    for step in steps:
        new, end = slice(end, end + step), end + step
        logits.append(model(ids[:, new], mask[:, :end], positions[:, new], cache, use_cache=True).logits)
    return torch.cat(logits, 1)[mask.bool()].float()


@pytest.mark.parametrize("kind", MODELS)
def test_prefill_and_decode_with_left_padding(device, kind, calls):
    stock, steps = build(kind, device), [70, 1, 1, 9, 1]
    ours, exact = accelerate(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    ids = torch.randint(101, (3, sum(steps)), device=device)
    mask = (torch.arange(sum(steps)) >= torch.tensor([[0], [5], [68]])).long().to(device)

    truth = in_steps(exact, ids, mask, steps)
    stock_error = (in_steps(stock, ids, mask, steps) - truth).norm(dim=1)
    assert calls == []
    error = (in_steps(ours, ids, mask, steps) - truth).norm(dim=1)
    assert calls == ["gated_delta_rule", "gated_rms_norm"] * 2 * len(steps)
    assert error.mean() < 1.3 * stock_error.mean() < 0.1 * truth.norm(dim=1).mean()
    assert error.max() < 2.5 * stock_error.max()


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation_that_reorders_or_rolls_back_the_states(device, options):
    stock = build(device=device, dtype=torch.float16)
    ids = torch.randperm(101).to(device)[None]  # Whatever token comes next, the lookup has a draft.
    ours = accelerate(copy.deepcopy(stock))
    expected, output = (model.generate(ids, max_new_tokens=6, **options) for model in (stock, ours))
    assert torch.equal(output, expected)


def retrain(model):
    """Under `use_kernels`, transformers fills every hook anew when the mode changes."""
    model.set_use_kernels(True, transformers.KernelConfig({}, inherit_mapping=False))
    return model.train().eval()


@pytest.mark.parametrize(
    "change", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), retrain, accelerate]
)
def test_tenon_stays_in_the_hooks(device, change, calls):
    model, ids = accelerate(build(device=device)), torch.randint(101, (1, 5), device=device)
    before = model(ids).logits
    assert torch.equal(change(model)(ids).logits, before)
    assert calls == ["gated_delta_rule", "gated_rms_norm"] * 4


def with_another_norm(model):
    model.model.layers[2].linear_attn.norm = torch.nn.Bilinear(16, 16, 16, dtype=model.dtype)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: build(dtype=torch.float32), {}, "type torch.float32, expected torch.bfloat16"),
        (lambda: build().train(), {}, "training mode"),
        (lambda: build(linear_key_head_dim=256), {}, "linear_attn has head_k_dim 256, expected 1 to 128"),
        (lambda: with_another_norm(build()), {}, "layers.2.linear_attn's norm is a Bilinear"),
        (build, {"quantize": "int8"}, "quantize is 'int8' for a model with linear attention"),
    ],
)
def test_a_refused_model_is_left_as_it_was(make, options, message, calls):
    model = make()
    with pytest.raises(ValueError, match=message):
        accelerate(model, **options)
    model.model.layers[0].linear_attn(torch.ones(1, 2, 64, dtype=model.dtype))
    assert calls == []


def test_hooks_that_are_turned_off_are_refused(monkeypatch):
    monkeypatch.setattr("kernels.kernelize", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match="did not take Tenon's functions"):
        accelerate(build())


def test_packed_sequences_are_refused():
    starts = torch.tensor([0, 2, 5], dtype=torch.int32)
    with pytest.raises(ValueError, match="packed in a row"):
        accelerate(build())(torch.randint(101, (1, 5)), cu_seq_lens_q=starts)


@pytest.mark.parametrize("kind", ["qwen3_next", "kimi_linear"])
def test_a_checkpoint_is_loaded(device, kind, tmp_path):
    model, ids = build(kind, device), torch.randint(101, (1, 5), device=device)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, device=device)(ids).logits, accelerate(model)(ids).logits)


def test_a_quantised_checkpoint_is_refused(tmp_path):
    config = build().config
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="it is quantised, expected 16-bit weights"):
        load(tmp_path)


def test_qwen3_5s_text_model_is_loaded_and_must_be_whole(tmp_path, calls):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=COMMON | GDN, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    whole.save_pretrained(tmp_path)
    ids = torch.randint(101, (1, 5))
    assert torch.equal(load(tmp_path / "config.json")(ids).logits, accelerate(whole)(ids).logits)
    assert len(calls) == 8

    tensors = load_file(tmp_path / "model.safetensors")
    save_file({key: x for key, x in tensors.items() if "0.linear_attn.A_log" not in key}, tmp_path / "less")
    (tmp_path / "less").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers.0.linear_attn.A_log is missing"):
        load(tmp_path)
