"""Checks of the choice of experts and of the expert layer."""

import math
from collections.abc import Iterator
from typing import Any

import torch

import tenon
from tenon import reference
from tenon._check.judge import FP32, SEVERAL_ROUNDINGS, Error, element_error, row_error
from tenon._check.layers import Moe, Routing
from tenon._check.probe import Probe, free_memory
from tenon._checkpoint.formats import PLAIN

_CPU_WEIGHTS = 2**28  # The reference takes a few seconds over so many.
# An 8-bit intermediate that rounds the other way moves a whole row. If all did, it would move by about 4%;
# without one of 16 experts it moves by over 10%.
_ROW_NOISE = 0.06


def affordable_experts(layer: Moe, device: torch.device) -> int:
    """Return how many experts to draw: what fits half of a GPU's free memory, or the CPU reference's time."""
    weights, format = 3 * layer.width * layer.inner, layer.format
    if device.type == "cpu":
        count = _CPU_WEIGHTS // weights
    else:
        count = int(free_memory(device) / 2 / (weights * {"16-bit": 2, "mxfp4": 0.54}.get(format.codes, 1)))
    return min(layer.experts, max(count, layer.top_k))


def route(probe: Probe, tokens: int, layer: Routing) -> Iterator[Error]:
    """Experts are a whole step apart, and groups a part of a step, so that rounding decides no choice."""
    groups = layer.rule.get("groups", 1)
    group = torch.arange(layer.experts, device=probe.device) // (layer.experts // groups)
    merits = (probe.permutations(tokens, layer.experts) + group / (4 * groups)) / layer.experts
    bias = probe.between(-0.1, 0.1, layer.experts) if layer.biased else None
    if bias is None:
        logits = 8 * merits - 4
    elif layer.rule["scoring"] == "sigmoid":
        logits = (0.15 + 0.7 * merits - bias).logit()
    else:  # Scores sum to 1, so the bias shrinks with them.
        logits, bias = (0.15 + 0.7 * merits - bias).log(), bias / (0.5 * layer.experts - bias.sum())
    weights, ids = probe.run(tenon.route, logits, layer.top_k, bias=bias, **layer.rule)
    expected_weights, expected_ids = reference.route(logits, layer.top_k, bias=bias, **layer.rule)
    if not torch.equal(ids, expected_ids):
        yield Error("ids", math.inf, FP32)
    yield element_error("weights", weights, expected_weights, FP32)


def moe(probe: Probe, tokens: int, layer: Moe) -> Iterator[Error]:
    format = layer.format

    def matrices(n: int, k: int) -> tenon.Experts:
        bias = probe.values(layer.experts, n, rms=0.5) if layer.biased else None
        if format == PLAIN:
            return tenon.Experts(probe.values(layer.experts, n, k, rms=k**-0.5), None, bias)
        return tenon.Experts(*probe.weight(format, layer.experts, n, k), bias)

    inner = layer.inner + -layer.inner % format.granule  # As the loader pads it, so that up starts a block.
    inputs = (
        probe.values(tokens, layer.width),
        probe.between(0.5, 1, tokens, layer.top_k),  # No weight is so small that its expert could go missing.
        probe.permutations(tokens, layer.experts)[:, : layer.top_k].int().contiguous(),
        matrices(2 * inner if layer.gated else inner, layer.width),
        matrices(layer.width, inner),
    )
    scheme = "none" if format == PLAIN else format.inputs or "mxfp4"
    options: dict[str, Any] = {**layer.activation, "scheme": scheme, "weight_first": layer.weight_first}
    if scheme == "static":
        x_scale, h_scale = (probe.scheme(format, bound).static_scale for bound in (2, 8))
        options |= {"scheme": "tensor", "x_scale": x_scale, "h_scale": h_scale}
    out, expected = probe.run(tenon.moe, *inputs, **options), reference.moe(*inputs, **options)
    if format.inputs is None:
        yield row_error("a row of out", out, expected, SEVERAL_ROUNDINGS / 2)
        yield element_error("out", out, expected, 2 * SEVERAL_ROUNDINGS)
    else:
        yield row_error("a row of out", out, expected, _ROW_NOISE)
        yield element_error("out", out, expected, 4 * _ROW_NOISE)
