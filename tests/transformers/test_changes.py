"""A change made after `accelerate` is followed as stock transformers follows it, or refused until undone."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import AttentionInterface, DynamicCache

from tenon._testing.pinning import recorded_choices
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tests.transformers.models import Trio, build, logits_of, stepwise, tokens

WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
LLAMA = "transformers.models.llama.modeling_llama"


def setting(path, value):
    def change(model):
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, model.model), name, value)

    return change


def replace_data(model):
    weight = model.model.layers[1].self_attn.v_proj.weight
    weight.data = -weight.data


def replace_parameter(model):
    layer = model.model.layers[1].mlp.up_proj
    layer.weight = nn.Parameter(-layer.weight)


def add_bias(model):
    layer = model.model.layers[1].mlp.up_proj
    layer.bias = nn.Parameter(layer.weight.new_ones(layer.out_features))


def swap_mlps(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


DENSE = {
    "scaling": setting("layers.1.self_attn.scaling", 1.0),
    "epsilon": setting("norm.variance_epsilon", 9.0),
    "activation": setting("layers.0.mlp.act_fn", nn.SiLU()),
    "window": setting("config.sliding_window", 2),
    "layer_types": lambda model: model.config.layer_types.reverse(),
    "rope scale": setting("rotary_emb.attention_scaling", 1.5),
    "rope frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "in place": lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "data": replace_data,
    "parameter": replace_parameter,
    "bias": add_bias,
    "modules": swap_mlps,
}
SPARSE = {
    "top_k": ("mixtral", setting("layers.1.mlp.gate.top_k", 1)),
    "renormalising": ("qwen3_moe", setting("layers.1.mlp.gate.norm_topk_prob", True)),
    "routed scale": ("deepseek_v2", setting("layers.1.mlp.gate.routed_scaling_factor", 4.0)),
    "groups": ("deepseek_v3", setting("layers.1.mlp.gate.num_group", 2)),
    "router weight": ("deepseek_v3", lambda model: model.model.layers[1].mlp.gate.weight.data.neg_()),
    "latent scaling": ("deepseek_v3", setting("layers.1.self_attn.scaling", 1.0)),
    "temperature": ("llama4_text", setting("layers.1.self_attn.floor_scale", 1)),
}


def after_change(model, change, ids, chunks):
    """Return the logits of the tokens that follow the change. Those before it leave a graph behind."""
    cache = DynamicCache()
    stepwise(model, ids[:, :12], [11, 1], cache=cache)
    change(model)
    return torch.cat([model(part, **{CACHE_FIELD: cache}).logits for part in ids[:, 12:].split(chunks, 1)], 1)


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("name", DENSE)
def test_a_filled_cache_goes_on_with_the_changed_model(device, name):
    trio, ids = Trio("qwen2", device, hidden_act="gelu", **WINDOWED), tokens(3, 16, device)
    trio.check(lambda model: after_change(model, DENSE[name], ids, [1, 1, 2]))
    trio.check(lambda model: model(ids).logits)


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("name", SPARSE)
def test_a_changed_last_layer_is_as_if_it_had_always_been_so(device, name):
    (kind, change), ids = SPARSE[name], tokens(3, 14, device)
    always = build(kind, device)
    change(always)
    want = stepwise(accelerate(always), ids, [11, 1, 1, 1])[:, 12:]
    assert torch.equal(after_change(accelerate(build(kind, device)), change, ids, 1), want)
    assert not torch.equal(after_change(accelerate(build(kind, device)), id, ids, 1), want)


@pytest.mark.parametrize("change", [setting("config.num_hidden_layers", 1), lambda m: m.model.layers.pop(0)])
def test_fewer_layers_need_an_empty_cache(device, change):
    trio, ids = Trio("qwen2", device, **WINDOWED), tokens(2, 20, device)
    cache = trio.ours(ids)[CACHE_FIELD]
    for model in (trio.ours, trio.stock, trio.exact):
        change(model)
    with pytest.raises(ValueError, match="runs 1 layers, expected the cache's 2"):
        trio.ours(ids[:, :1], **{CACHE_FIELD: cache})
    trio.check(lambda model: model(ids, use_cache=False).logits)


@contextlib.contextmanager
def own_attention(model):
    with mock.patch.dict(AttentionInterface._global_mapping, own=lambda *_, **__: None):
        model.config._attn_implementation = "own"
        yield
        model.config._attn_implementation = "sdpa"


def own_class_forward(model):
    kind = type(model.model.layers[0].mlp)
    return mock.patch.object(kind, "forward", functools.wraps(kind.forward)(lambda _, x: x))


def decorated_forward(model):
    return mock.patch.object(type(model.model), "forward", torch.no_grad()(lambda *_, **__: None))


def adapter(model):
    attention = model.model.layers[1].self_attn
    return mock.patch.dict(attention._modules, q_proj=nn.Sequential(attention.q_proj))


PASSING = {
    "q_proj is a torch.nn.modules.container.Sequential": adapter,
    "model.norm has a forward hook": lambda model: model.model.norm.register_forward_hook(print),
    "a global forward hook": lambda _: register_module_forward_hook(lambda *_: None),
    "LlamaMLP with a replaced forward": own_class_forward,
    "LlamaModel with a replaced forward": decorated_forward,
    "modeling_llama.rotate_half is replaced": lambda _: mock.patch(f"{LLAMA}.rotate_half", torch.neg),
    "modeling_llama.create_causal_mask is replaced": lambda _: mock.patch(f"{LLAMA}.create_causal_mask"),
    "attn_implementation 'own' would never run": own_attention,
    "attn_implementation 'sdpa' would never run": lambda _: mock.patch.dict(
        AttentionInterface._global_mapping, sdpa=lambda *_, **__: None
    ),
}


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("message", PASSING)
def test_a_cache_outlives_a_refused_change(device, message):
    model, ids = accelerate(build("llama", device)), tokens(2, 6, device)
    cache = model(ids[:, :5])[CACHE_FIELD]
    with PASSING[message](model), pytest.raises(ValueError, match=message):
        model(ids[:, :1], **{CACHE_FIELD: cache})
    assert torch.equal(model(ids[:, 5:], **{CACHE_FIELD: cache}).logits, stepwise(model, ids, [5, 1])[:, 5:])


def test_a_replaced_gate_of_the_experts_is_refused(device):
    model = accelerate(build("mixtral", device))
    cache = model(tokens(1, 3, device))[CACHE_FIELD]
    model.model.layers[1].mlp.experts._apply_gate = lambda x: x.chunk(2, -1)[1]
    with pytest.raises(ValueError, match="experts has a replaced _apply_gate"):
        model(tokens(1, 1, device), **{CACHE_FIELD: cache})


def test_a_weight_that_two_layers_share_changes_in_both(device):
    trio, ids = Trio("llama", device), tokens(2, 12, device)

    def run(model):
        first, second = (layer.mlp.up_proj for layer in model.model.layers)
        second.weight = first.weight
        model(ids)
        first.weight.data.neg_()
        return model(ids).logits

    trio.check(run)


def test_following_a_setting_copies_no_weight(device):
    model = accelerate(build("qwen2", device))
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    DENSE["scaling"](model)
    assert torch.equal(logits_of(model), logits_of(copy.deepcopy(model)))
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


def test_an_fp32_router_is_not_rounded(device):
    model = build("deepseek_v2", device, num_experts_per_tok=1)
    steps = torch.arange(8, device=device)[:, None]
    model.model.layers[1].mlp.gate.weight.data = (1 + steps * 2.0**-12).repeat(1, 64) / 64  # All 1/64 in bf16
    with recorded_choices() as choices:
        accelerate(model)(tokens(1, 20, device))
    assert set(choices[0].flatten().tolist()) == {0, 7}
