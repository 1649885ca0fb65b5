"""The check that stands between a result and its timing."""

import math

import pytest
import torch

from tenon.bench.check import WrongResultError, check_noisy_rows, check_rows


@pytest.fixture
def expected():
    rows = torch.randn(5, 8192, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows[3] *= 1e-4
    return rows


def test_rounding_to_bf16_passes_and_one_wrong_element_does_not(expected):
    got = expected.bfloat16()
    check_rows("out", got, expected)
    got[2, 77] += 0.25
    with pytest.raises(WrongResultError, match=r"out is wrong: 1 of 40960 .*\n.*\[2, 77\]"):
        check_rows("out", got, expected)


def test_a_small_row_is_judged_by_its_own_size(expected):
    got = expected.clone()
    got[3] = 0
    with pytest.raises(WrongResultError, match=r"within \[3\.\.3, "):
        check_rows("out", got, expected)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_infinity_are_wrong(expected, value):
    got = expected.clone()
    got[4, -1] = value
    with pytest.raises(WrongResultError, match=r"\[4, 8191\]"):
        check_rows("out", got, expected)


def test_nan_is_wrong_even_where_the_reference_has_it(expected):
    expected[4, -1] = math.nan
    with pytest.raises(WrongResultError):
        check_rows("out", expected, expected)


def test_a_shape_that_would_broadcast_is_wrong():
    with pytest.raises(WrongResultError, match=r"shape \[1, 4\], expected \[3, 4\]"):
        check_rows("out", torch.ones(1, 4), torch.ones(3, 4))


def test_an_fp8_element_may_be_one_code_off_but_not_three():
    expected = torch.full((1, 8), 16.0).to(torch.float8_e4m3fn)
    got = expected.clone()
    got.view(torch.uint8)[0, 5] += 1
    check_rows("out", got, expected)
    got.view(torch.uint8)[0, 5] += 2
    with pytest.raises(WrongResultError, match=r"\[0, 5\] is 22, expected 16"):
        check_rows("out", got, expected)


def test_noise_is_bounded_over_each_row_and_in_each_element(expected):
    got = expected + 0.03 * expected.roll(1, -1)
    check_noisy_rows("out", got, expected, 0.04)
    got[3] = expected[3] * 1.05
    with pytest.raises(WrongResultError, match=r"RMS error of a row.*within \[3\.\.3, "):
        check_noisy_rows("out", got, expected, 0.04)
    got = expected.clone()
    got[1, 9] += 1
    with pytest.raises(WrongResultError, match=r"\[1, 9\]"):
        check_noisy_rows("out", got, expected, 0.04)
