"""NaN or infinity in one token of a drawn call shows in that token's results, and changes no other's."""

import math

import pytest
import torch

import tenon
from tenon import Quantized, reference
from tenon.reference._numbers import bits
from tenon.reference._quant import FP4, decode
from tenon.reference._sparse import read_index_cache, read_latent_cache
from tests.property.numbered import drawn_call, drawn_test
from tests.support.samples import CASES, SAMPLES, cases_of


def _by_token(call, name, tensor):
    return torch.atleast_2d(tensor).movedim(cases_of(call).token_axes().get(name, 0), 0)


def _cached(call, fetch):
    """What each token's slot holds, or zeros if it has none."""
    cache, slots = call["cache"], call["slots"]
    if call.operator is tenon.write_index_cache:
        sides = [read_index_cache(fetch(cache), torch.arange(cache[..., 0].numel()), call["shuffled"])]
    elif call.operator is tenon.write_scaled_mla_cache:
        sides = [read_latent_cache(fetch(cache), torch.arange(cache[..., 0].numel()))]
    elif isinstance(cache, torch.Tensor):
        sides = [fetch(cache).double().flatten(0, 1)]
    else:
        cache = cache._make(fetch(field) if torch.is_tensor(field) else field for field in cache)
        blocks, page = reference._cache.by_token(cache)[0].shape[:2]
        sides = reference.read_cache(cache, torch.arange(blocks * page))
    rows = torch.cat([side.flatten(1) for side in sides], 1)
    places = slots.clamp(0, len(rows) - 1)
    return rows[places].masked_fill((places != slots)[:, None], 0)


def _results(target, call, kernel):
    """Run the call, and return the numbers that each output stands for, by token."""
    fetch = target.run(call, kernel).fetch
    results = {"cache": _cached(call, fetch)} if {"slots", "cache"} <= call.arguments.keys() else {}
    outputs = {name.removesuffix(".codes") for name in cases_of(call).outputs.split()} - {"cache"}
    for name, value in call.arguments.items():
        if value is not None and name in outputs:
            quantised = isinstance(value, Quantized)
            numbers = reference.dequantize(value._make(map(fetch, value))) if quantised else fetch(value)
            results[name] = _by_token(call, name, numbers.double())
    return results


def _same(a, b):
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _may_vanish(call, output, value):
    """What the manual says can give a finite result."""
    hidden, given = cases_of(call).may_hide, call.arguments.get
    scheme = given("scheme") if isinstance(given(output), Quantized) else None
    if hidden == "all" or (scheme and scheme.group == "tensor" and scheme.dtype in (torch.int8, FP4)):
        return True
    if math.isnan(value):
        return False
    if scheme:
        saturates = scheme.static_scale is not None
    elif output == "cache":
        saturates = sum(name.endswith("_scale") and t.dim() == 3 for name, t in call.tensors().items()) < 2
    else:
        saturates = call[output].itemsize == 1 or given("x_scale") is not None or given("h_scale") is not None
    bounded = given("limit") or given("activation") == "situ" or hidden == "infinity"
    return saturates or bounded


def _put(tensor, place, value):
    """A type without infinity gets NaN."""
    value = torch.tensor(value if tensor.itemsize > 1 else math.nan).to(tensor.dtype)
    bits(tensor)[place] = bits(value)
    return value.item()


def _check_rows(target, call, draw, value):
    tensors = call.tensors()
    inputs = [
        _by_token(call, name, tensors[name])
        for name in cases_of(call).token_inputs.split()
        if name in tensors and tensors[name].is_floating_point() and tensors[name].numel() > 1
    ]
    if not inputs:
        return
    rows, kernels = draw.pick(*inputs), target.candidates(call)
    token = draw.below(len(rows))
    as_drawn = {kernel: _results(target, call, kernel) for kernel in kernels}
    bits(rows)[token] = 0
    without = call
    if call.operator.__name__ == "moe":  # A bias would bring even a row of zeros into h's scale.
        without = call.but(ids=call["ids"].index_fill(0, torch.tensor(token), -1))
    zeroed = {kernel: _results(target, without, kernel) for kernel in kernels}
    merges = call.operator.__name__.startswith("merge")  # Some of a token's parts may have no weight.
    value = _put(rows, token if merges else (token, *map(draw.below, rows.shape[1:])), value)
    shares_scale = call.arguments.get("scheme") == "tensor"

    for kernel in kernels:
        for name, got in _results(target, call, kernel).items():
            own, clean, drawn = torch.arange(len(got)) == token, zeroed[kernel][name], as_drawn[kernel][name]
            vanishes, about = _may_vanish(call, name, value), f"{kernel}: {value} in token {token}"
            if not (shares_scale and vanishes):  # If h stays finite, it rightly has a part in that scale.
                assert _same(got[~own], clean[~own]), f"{about} changes other tokens of {name}"
            if not vanishes and not _same(drawn[own], clean[own]):
                assert (clean[own].isfinite() & ~got[own].isfinite()).any(), f"{about} is lost in {name}"


def _check_moves(target, call, draw, value):
    source, out = (call.tensors()[name] for name in cases_of(call).moves)
    if not source.is_floating_point():
        return
    place, results = tuple(map(draw.below, source.shape)), []
    for number in (1.0, 2.0):
        bits(source)[place] = bits(torch.tensor(number).to(source.dtype))
        results.append(decode(target.run(call).fetch(out)))
    _put(source, place, value)
    got, moved = decode(target.run(call).fetch(out)), results[0].nan_to_num() != results[1].nan_to_num()
    assert _same(got[~moved], results[0][~moved])
    assert not got[moved].isfinite().any()


@pytest.mark.parametrize("operator", [name for name, cases in CASES.items() if not cases.moves])
def test_the_token_inputs_are_arguments(operator):
    """A misspelt one would be passed over."""
    tensors = SAMPLES[operator](lambda _: torch.float8_e4m3fn).tensors()
    assert set() < set(CASES[operator].token_inputs.split()) <= tensors.keys()


@drawn_test(gpu=400, model=78, cpu=156)
def test_a_non_finite_token(target, operator, draw):
    call = drawn_call(draw, target, operator)
    value = (math.nan, math.inf, math.nan, -math.inf)[draw.number % 4]
    if target.plan(call).kernel:
        (_check_moves if CASES[operator].moves else _check_rows)(target, call, draw, value)
