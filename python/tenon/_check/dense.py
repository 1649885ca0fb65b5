"""Checks of the norms, activations, quantisers and linear layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Quantized, reference
from tenon._check.judge import FP32, ONE_ROUNDING, SEVERAL_ROUNDINGS, Error, code_error, element_error
from tenon._check.layers import Norm
from tenon._check.probe import Probe
from tenon._checkpoint.formats import PLAIN, Format
from tenon._limits import BLOCK
from tenon.reference._quant import dequantize

_REFERENCE_WEIGHTS = 2**21  # So many of a matrix's elements are in float64 at a time.


def _quantized_errors(got: Quantized | None, values: Tensor, scheme: tenon.Scheme) -> Iterator[Error]:
    assert got is not None
    scales = reference.quantize(values, scheme).scales
    yield element_error("scales", got.scales.reshape(-1, 1), scales.reshape(-1, 1), FP32)
    yield code_error("codes", got, values, FP32)


def norm(probe: Probe, tokens: int, layer: Norm) -> Iterator[Error]:
    x, residual = (probe.values(tokens * layer.rows, layer.width, rms=rms) for rms in (1, 3))
    gain, eps = probe.gain(layer.width) - layer.weight_offset, layer.eps
    options: dict[str, Any] = {"weight_offset": layer.weight_offset}
    total = torch.zeros_like(x)
    if layer.adds_residual:
        expected, expected_total = reference.add_rms_norm(x, residual, gain, eps, **options)
    else:
        expected = reference.rms_norm(x, gain, eps, **options)
    if layer.reader != PLAIN:
        options |= {"residual": residual, "residual_out": total} if layer.adds_residual else {}
        scheme = probe.scheme(layer.reader)
        got = probe.run(tenon.rms_norm_quantize, x, gain, scheme, eps, **options)
        yield from _quantized_errors(got, expected, scheme)
    elif layer.adds_residual:
        out, total = probe.run(tenon.add_rms_norm, x, residual, gain, eps, **options)
        yield element_error("out", out, expected, ONE_ROUNDING)
    else:
        yield element_error("out", probe.run(tenon.rms_norm, x, gain, eps, **options), expected, ONE_ROUNDING)
    if layer.adds_residual:
        yield element_error("residual_out", total, expected_total, ONE_ROUNDING)


def layer_norm(probe: Probe, tokens: int, layer: Norm) -> Iterator[Error]:
    x, residual = (probe.values(tokens * layer.rows, layer.width, rms=rms) + 1 for rms in (1, 3))
    weights = probe.gain(layer.width), probe.values(layer.width), layer.eps
    if layer.adds_residual:
        out, total = probe.run(tenon.add_layer_norm, x, residual, *weights)
        expected, expected_total = reference.add_layer_norm(x, residual, *weights)
        yield element_error("residual_out", total, expected_total, ONE_ROUNDING)
    else:
        out, expected = probe.run(tenon.layer_norm, x, *weights), reference.layer_norm(x, *weights)
    yield element_error("out", out, expected, ONE_ROUNDING)


def two_norms(probe: Probe, tokens: int, widths: list[int], eps: float, format: Format) -> Iterator[Error]:
    """The norms of latent attention's query and latent, which are the first columns of one matrix."""
    q, latent, _ = probe.values(tokens, sum(widths), rms=3).split(widths, 1)
    gain = probe.gain(widths[0])
    second = tenon.SecondNorm(latent, probe.gain(widths[1]), latent.new_zeros(latent.shape), eps)
    expected = reference.rms_norm(q, gain, eps)
    if format == PLAIN:
        normed = q.new_zeros(q.shape)
        probe.run(tenon.rms_norm_quantize, q, gain, None, eps, second=second, normed=normed)
        yield element_error("normed", normed, expected, ONE_ROUNDING)
    else:
        scheme = probe.scheme(format)
        got = probe.run(tenon.rms_norm_quantize, q, gain, scheme, eps, second=second)
        yield from _quantized_errors(got, expected, scheme)
    yield element_error(
        "second.out", second.out, reference.rms_norm(latent, second.weight, eps), ONE_ROUNDING
    )


def activation(
    probe: Probe, tokens: int, inner: int, options: dict[str, Any], format: Format
) -> Iterator[Error]:
    x = probe.values(tokens, 2 * inner, rms=max(2, options.get("limit", 0)))
    expected = reference.gated_activation(x, **options)
    if format == PLAIN:
        yield element_error("out", probe.run(tenon.gated_activation, x, **options), expected, ONE_ROUNDING)
    else:
        scheme = probe.scheme(format, bound=10)
        got = probe.run(tenon.gated_activation_quantize, x, scheme, **options)
        yield from _quantized_errors(got, expected, scheme)


def quantize(probe: Probe, tokens: int, width: int, format: Format) -> Iterator[Error]:
    x, scheme = probe.values(tokens, width) * probe.gain(width), probe.scheme(format)
    yield from _quantized_errors(probe.run(tenon.quantize, x, scheme), x, scheme)


def linear(
    probe: Probe, m: int, n: int, k: int, biased: bool, out_dtype: torch.dtype | None
) -> Iterator[Error]:
    x, weight = probe.values(m, k), probe.values(n, k, rms=k**-0.5)
    bias = probe.values(n) if biased else None
    out = probe.run(tenon.linear, x, weight, bias, out_dtype=out_dtype)
    expected = torch.empty_like(out, dtype=torch.float64)
    wide = x.double()
    for rows in _runs(n, k):
        expected[:, rows] = reference.linear(wide, weight[rows], None if bias is None else bias[rows])
    yield element_error("out", out, expected, FP32 if out_dtype == torch.float32 else ONE_ROUNDING)


def scaled_linear(probe: Probe, m: int, n: int, k: int, biased: bool, format: Format) -> Iterator[Error]:
    x_scales = {"block": (m, -(-k // BLOCK)), "token": (m, 1)}.get(format.inputs or "", (1,))
    x, weight = probe.codes(probe.code_type(format), (m, k), x_scales), probe.weight(format, n, k)
    bias = probe.values(n) if biased else None
    out = probe.run(tenon.scaled_linear, x, weight, bias, out_dtype=probe.dtype)
    # With a row of scales for each row of codes, the weight can be cut anywhere.
    rows_per_scale = {"block": BLOCK, "channel": 1}.get(format.weights or "", n)
    scales = weight.scales.repeat_interleave(rows_per_scale, 0)[:n]
    expected = torch.empty_like(out, dtype=torch.float64)
    wide = dequantize(x)
    for rows in _runs(n, k):
        part = dequantize(Quantized(weight.codes[rows], scales[rows]))
        expected[:, rows] = reference.linear(wide, part, None if bias is None else bias[rows])
    # Hopper's fp8 instructions keep only about 14 bits of a partial sum.
    yield element_error("out", out, expected, SEVERAL_ROUNDINGS if format.codes == "fp8" else ONE_ROUNDING)


def _runs(n: int, k: int) -> list[slice]:
    step = max(_REFERENCE_WEIGHTS // k, 1)
    return [slice(first, first + step) for first in range(0, n, step)]
