"""Every operator traces with fake tensors and under `torch.compile(fullgraph=True)`."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tenon
from tenon import _control
from tenon._testing.memory import BF16, Mirror
from tenon.reference._numbers import bits
from tests.support.samples import SAMPLES, cases_of, labelled

pytestmark = pytest.mark.once_per_device

CALLS = SAMPLES | labelled("entangled")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch's caches on disk would outlive a change to a schema."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def describe(result):
    return tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype, t.stride(), t.device), result)


def test_fake_tensors_get_the_shapes_of_real_ones(target, sample):
    arguments = Mirror(target.device)(sample.without(*cases_of(sample).returned.split()))
    with _control.count_calls() as counts, FakeTensorMode() as mode:
        fake = sample.operator(**tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    assert counts == {}
    with target.force():
        assert describe(fake) == describe(sample.operator(**arguments))


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_writes_what_an_eager_one_must(target, name):
    call, mirror = CALLS[name](target.fp8_type), Mirror(target.device)
    compiled = torch.compile(call.operator, fullgraph=True, backend="aot_eager")
    with target.force(), _control.count_calls() as counts:
        compiled(**mirror(call.arguments))
    assert [calls for calls, _ in counts.values()] == [1]
    assert call.faults(mirror) == []


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tenon":
            self.call = operator, args
            return None
        return operator(*args, **kwargs or {})


def test_opcheck(target, sample, monkeypatch):
    """The schema must declare each tensor that is written."""
    # opcheck takes NaN in an input for a sign that it changed.
    clean = tree_map_only(
        torch.Tensor, lambda t: t.float().nan_to_num().to(target.device, t.dtype), sample.arguments
    )
    # It also looks for changes with allclose, which takes no fp8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(bits(a), bits(b)))
    with Recorder() as recorder:
        sample.operator(**clean)
    with target.force():
        report = torch.library.opcheck(*recorder.call, test_utils=("test_schema", "test_faketensor"))
    assert set(report.values()) == {"SUCCESS"}


def decoder_layer(x, residual, weights, table, kv, positions, slots, block_table, lengths):
    """Norms and rotates in place, slices one QKV matrix, and reads the packed cache that it just wrote."""
    tenon.add_rms_norm(x, residual, weights["norm"], out=x, residual_out=residual)
    q, k, v = tenon.linear(x, weights["qkv"]).view(-1, 8, 32).split([4, 2, 2], 1)
    cache = tenon.KvCache(*kv.chunk(2, -1), "hnd")
    tenon.rope_and_cache(
        q, k, v, tenon.Rotation(positions, *table.chunk(2, -1)), cache, slots, q_out=q, k_out=k
    )
    attended = tenon.paged_attention(q, cache, block_table, lengths).flatten(1)
    return tenon.gated_activation(tenon.linear(attended, weights["up"])), k


def layer_inputs(tokens, cache_type):
    def random(*shape):
        return (torch.randn(shape) * 0.3).to(BF16)

    weights = {"norm": random(64), "qkv": random(256, 64), "up": random(96, 128)}
    blocks, positions = torch.randperm(12)[:tokens], torch.randint(16, (tokens,))
    state = [
        random(tokens, 64),
        random(tokens, 64),
        weights,
        random(16, 32),
        random(12, 2, 16, 64).to(cache_type),
    ]
    return [*state, positions, blocks * 16 + positions, blocks.int()[:, None], positions.int() + 1]


def compare_layers(target, compiled, tokens, cache_type):
    inputs = layer_inputs(tokens, cache_type)
    outcomes = []
    for layer in (decoder_layer, compiled):
        arguments = Mirror(target.device)(inputs)
        with target.force():
            outcomes.append((layer(*arguments), arguments))
    torch.testing.assert_close(
        *tree_map_only(torch.Tensor, lambda t: t.cpu().double(), outcomes), rtol=0, atol=0
    )


def test_one_graph_serves_every_token_count(target):
    compiled = torch.compile(decoder_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compare_layers(target, compiled, 3, BF16)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_layers(target, compiled, 7, BF16)


@pytest.mark.large_on_gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_layer_under_inductor(target, fp8):
    compiled = torch.compile(
        decoder_layer, fullgraph=True, options={"fx_graph_cache": False, "compile_threads": 1}
    )
    compare_layers(target, compiled, 3, target.fp8 if fp8 else BF16)


@pytest.mark.once_per_device
@pytest.mark.large_on_gpu
def test_mxfp4_under_inductor(target):
    def layer(x, weight):
        codes, scales = tenon.quantize(weight, tenon.Scheme(torch.float4_e2m1fn_x2, 32, "even"))
        out = tenon.batched_linear(x, tenon.Quantized(codes[None], scales[None]))
        return out, tenon.shuffle_scales(scales).view(torch.uint8)

    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, device=target.device) for shape in [(1, 3, 64), (8, 64)]
    ]
    with target.force():
        torch.testing.assert_close(
            torch.compile(layer, fullgraph=True)(*inputs), layer(*inputs), rtol=0, atol=0
        )
