"""No operator has a gradient. A backward pass that needs one raises, and the forward pass is unaffected."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import tenon
from tenon import aiter
from tenon._testing.memory import BF16, Mirror
from tests.conformance.test_tracing import decoder_layer, layer_inputs
from tests.support.samples import SAMPLES, core_name

pytestmark = pytest.mark.once_per_device

REFUSAL = "autograd needs its gradient, expected inference only"


def norm_by_packet(x, out):
    torch.ops.tenon.rms_norm(out, None, x, None, None, 1e-6, 0.0, False)


def norm_by_keywords(x, out):
    options = {"eps": 1e-6, "weight_offset": 0.0, "round_steps": False}
    torch.ops.tenon.rms_norm.default(out=out, residual_out=None, x=x, residual=None, weight=None, **options)


NORMS = {
    "native": lambda x, out: tenon.rms_norm(x, None, out=out),
    "packet": norm_by_packet,
    "keywords": norm_by_keywords,
    "facade": lambda x, out: aiter.rmsnorm2d_fwd_with_add(
        out, x, x, torch.empty_like(x), x[0].detach(), 1e-6
    ),
}


def rows(target, **options):
    return torch.randn(4, 16, dtype=BF16, device=target.device, **options)


def separated(target, call):
    """Return a call's arguments as separate tensors on the device, and those of them that it writes."""
    copies = {id(t): t.to(target.device, copy=True) for t in call.tensors().values()}
    written = {expectation.tensor.untyped_storage().data_ptr() for expectation in call.expectations}
    outputs = [copies[id(t)] for t in call.tensors().values() if t.untyped_storage().data_ptr() in written]
    return tree_map_only(torch.Tensor, lambda t: copies[id(t)], call.arguments), outputs


def test_every_write_is_counted(target, sample):
    arguments, outputs = separated(target, sample)
    versions = [out._version for out in outputs]
    with torch.no_grad():
        tenon.plan(sample.operator, **arguments)
        assert [out._version for out in outputs] == versions
        sample.operator(**arguments)
    assert outputs and all(out._version > before for out, before in zip(outputs, versions, strict=True))


@pytest.mark.parametrize(
    "name", sorted(set(SAMPLES) - {"shuffle_scales", "top_keys", "select_keys"})
)  # No floats
def test_no_output_passes_for_a_constant(target, name):
    call = SAMPLES[name](target.fp8_type)
    arguments, outputs = separated(target, call)
    floats = [t for t in tree_leaves(arguments) if torch.is_tensor(t) and t.is_floating_point()]
    source = next(t for t in floats if all(t is not out for out in outputs)).requires_grad_()
    call.operator(**arguments)
    results = [out for out in outputs if out.is_floating_point()]
    assert results
    for out in results:
        with pytest.raises(RuntimeError, match=f"^{core_name(call)}: {REFUSAL}"):
            torch.autograd.grad(out, source, torch.empty_like(out), retain_graph=True)


@pytest.mark.parametrize("entry", NORMS)
def test_a_residual_does_not_hide_the_missing_gradient(target, entry):
    x, out = rows(target, requires_grad=True), rows(target)
    NORMS[entry](x, out)
    with pytest.raises(RuntimeError, match=REFUSAL):
        (x + out).sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("entry", NORMS)
def test_a_saved_tensor_that_is_overwritten(target, entry, mode):
    x = rows(target)
    loss = (x * rows(target, requires_grad=True)).sum()
    with mode():
        NORMS[entry](rows(target), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("part", [lambda x: x, lambda x: 2 * x, lambda x: (2 * x).chunk(2)[1]])
def test_an_overwritten_tensor_loses_its_gradient(target, part):
    out = part(rows(target, requires_grad=True))
    tenon.rms_norm(torch.ones_like(out), None, out=out)
    with pytest.raises(RuntimeError, match=REFUSAL):
        out.sum().backward()


def test_views_of_one_buffer_are_written_in_turn(target):
    x, buffer = rows(target, requires_grad=True), rows(target).repeat(3, 1)
    parts = list(buffer.chunk(3))
    with torch.no_grad():
        parts[2] = buffer[8:]
    for part in parts:
        tenon.rms_norm(x, None, out=part)
    for part in parts:
        with pytest.raises(RuntimeError, match=REFUSAL):
            (x + part).sum().backward()


def test_a_shuffled_weight_of_the_facade(target):
    weight = torch.randn(16, 32, dtype=BF16, device=target.device, requires_grad=True)
    with pytest.raises(RuntimeError, match=REFUSAL):
        (weight + aiter.ops.shuffle.shuffle_weight(weight)).sum().backward()


def test_a_gradient_that_passes_no_operator_is_right(target):
    x, gain = rows(target, requires_grad=True), rows(target, requires_grad=True)
    normed = tenon.rms_norm(x, None)
    assert torch.equal(torch.autograd.grad((normed * gain).sum(), gain)[0], normed)


def test_forward_mode_is_refused(target):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=REFUSAL):
        tenon.rms_norm(forward_ad.make_dual(rows(target), rows(target)), None)


def test_an_inference_tensor_can_be_written_outside_inference_mode(target):
    with torch.inference_mode():
        out = rows(target)
    x = rows(target, requires_grad=True)
    assert torch.equal(tenon.rms_norm(x, None, out=out), tenon.rms_norm(x, None))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_of_parameters_still_runs_forward(target, compiled):
    """It writes in place, and to the results of `split`."""
    torch.compiler.reset()
    layer = torch.compile(decoder_layer, fullgraph=True, backend="aot_eager") if compiled else decoder_layer
    inputs = layer_inputs(3, BF16)
    expected = decoder_layer(*Mirror(target.device)(inputs))
    inputs = Mirror(target.device)(inputs)
    inputs[2] = {name: torch.nn.Parameter(weight) for name, weight in inputs[2].items()}
    results = layer(*inputs)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=REFUSAL):
        results[0].sum().backward()
