"""`aiter.dtypes.fp8` follows the device. Each AMD model stands in for its card."""

import dataclasses

import pytest
import torch

import tenon
from tenon import aiter, reference
from tenon.aiter import _fp8
from tests.support import targets

FLAVOURS = {
    "model_gfx942": (torch.float8_e4m3fnuz, 0x7F, 240),
    "model_gfx950": (torch.float8_e4m3fn, 0x7E, 448),
}


def forget_the_device():
    _fp8._probe.cache_clear()
    for name in ("fp8", "d_dtypes"):
        vars(aiter.dtypes).pop(name, None)


@pytest.fixture(params=FLAVOURS)
def card(request, monkeypatch):
    if problem := targets.problems()[request.param]:
        pytest.skip(problem)
    target = targets.Target(request.param)
    (backend,) = (backend for backend in tenon.backends() if backend.name == target.name)
    monkeypatch.setattr(_fp8, "backends", lambda: [dataclasses.replace(backend, device_type="cuda")])
    forget_the_device()
    with target.force():
        yield target
    forget_the_device()


def test_quantised_tokens_have_the_flavour_of_the_card(card):
    dtype, largest_code, largest = FLAVOURS[card.name]
    assert aiter.dtypes.fp8 == aiter.dtypes.d_dtypes["fp8"] == dtype
    codes, scales = aiter.per_token_quant_hip(
        torch.ones(1, 8, dtype=torch.bfloat16), quant_dtype=aiter.dtypes.fp8
    )
    assert codes.view(torch.uint8).tolist() == [[largest_code] * 8]
    assert scales.item() == pytest.approx(1 / largest)


def product(x, weight, weight_scale):
    return aiter.gemm_a8w8(x, weight, torch.ones(len(x), 1), weight_scale)


def test_plain_bytes_are_read_in_that_flavour(card):
    k = torch.ones(1, 1, 16, dtype=torch.bfloat16)
    k_cache, v_cache = torch.zeros(2, 1, 1, 1, 16, dtype=torch.uint8)
    slots, one = torch.zeros(1, dtype=torch.int64), torch.ones(1)
    aiter.reshape_and_cache_flash(k, k, k_cache, v_cache, slots, "fp8", one, one)
    assert k_cache.unique().tolist() == [0x40 if card.name == "model_gfx942" else 0x38]


def test_the_other_flavour_is_refused(card):
    x = torch.ones(16, 32).to(card.other_fp8)
    with pytest.raises(RuntimeError, match=f"expected {str(card.fp8).removeprefix('torch.')}, the fp8 of"):
        product(x, x, torch.ones(16, 1))


def test_a_converted_weight_gives_exact_products(card):
    """Each code is picked out by a row of the identity. fnuz's 240 has no OCP code."""
    codes = torch.arange(256, dtype=torch.uint8).view(card.other_fp8).float()
    codes = codes.where(codes.isfinite() & ((codes.abs() != 240) | (card.fp8 == torch.float8_e4m3fnuz)), 0)
    weight = tenon.Quantized(codes.view(16, 16).to(card.other_fp8), torch.ones(16, 1))
    converted = tenon.convert_fp8(weight, aiter.dtypes.fp8)
    out = product(torch.eye(16).to(aiter.dtypes.fp8), converted.codes, converted.scales)
    assert torch.equal(out.double().T, reference.dequantize(weight))
