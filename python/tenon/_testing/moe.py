"""Builds calls of the expert layer. Experts that no token chose, and tokens that are not live, hold poison.

h is rounded and perhaps quantised, so the last bit of a sum can flip a code. The slack follows each such
doubt through w2. In an `exact` call the first product is a sum of small whole numbers, which every kernel
gets exactly, so that hardly any of h is in doubt and the judgement is as tight as that of one product.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad as padded

import tenon
from tenon import Experts, Quantized, Scheme, reference
from tenon._limits import BLOCK
from tenon._testing.activation import activated_between
from tenon._testing.call import Call
from tenon._testing.gemm import short_sum_slack
from tenon._testing.judge import ROUNDOFF, Near, rounding_doubt, sum_roundoff
from tenon._testing.memory import BF16, FP16, FP32, Fp8Type, fill, placed, poisoned, scalar
from tenon._testing.quant import code_range, code_type
from tenon._testing.routing import make_choices
from tenon.reference._numbers import bits, rounded
from tenon.reference._quant import E8M0, FP4, LARGEST_CODE, spread
from tenon.reference._routing import local_ids, pairs_by_expert

_GROUPS: dict[str, Any] = {"tensor": "tensor", "token": "token", "block": BLOCK}


def _powers(shape: Sequence[int], exact: bool) -> Tensor:
    """Factors from 1/2 to 2, so that a neighbour's scale is far off."""
    return (1 << torch.randint(3, shape)) / 2 if exact else 2.0 ** (2 * torch.rand(shape) - 1)


def _tokens(shape: Sequence[int], scheme: str, weight_type: torch.dtype, exact: bool) -> Tensor:
    """If `exact`, each run under a scale is a power of two times codes, and has the largest code."""
    runs = (1 if scheme == "tensor" else shape[0], -(-shape[1] // BLOCK) if scheme == "block" else 1)
    powers = spread(_powers(runs, exact), torch.Size(shape))
    if not exact:
        return torch.randn(shape) * powers
    codes = 16.0 * torch.randint(-4, 5, shape)
    if scheme in _GROUPS:
        codes[:, ::BLOCK] = LARGEST_CODE[weight_type]
    return codes * powers / 64


def _experts(
    shape: Sequence[int],
    active: list[int],
    scheme: str,
    dtype: torch.dtype,
    exact: bool,
    gain: float,
    row_scales: bool,
    by_column: bool,
    bias: torch.dtype | None,
    placement: dict[str, int],
) -> Experts:
    """Return plain matrices [E, N, K], whose products with x have a deviation of about `gain`."""
    experts, n, k = shape
    deviation = 3 if dtype == FP4 else 1.5 if exact else 60
    size = gain * 2.0 ** round(-math.log2(deviation * k**0.5))
    weight = poisoned((experts, n, k // 2 if dtype == FP4 else k), dtype, **placement)

    def draw(part: Sequence[int]) -> Tensor:
        if dtype == FP4:
            return torch.randint(256, part, dtype=torch.uint8)
        values = torch.randint(-2, 3, part).float() if exact else (torch.randn(part) * 60).clamp(-127, 127)
        return (values * size if scheme == "none" else values).to(dtype)

    for e in active:
        fill(weight[e], draw)

    scales = None
    if dtype == FP4:
        scales = poisoned((experts, n, k // 32), E8M0, **placement)
        powers = torch.randint(3, (len(active), n, k // 32), dtype=torch.uint8)
        bits(scales)[active] = powers + (126 + round(math.log2(size)))
    elif scheme != "none":
        each = (-(-n // BLOCK), -(-k // BLOCK)) if scheme == "block" else (n if row_scales else 1, 1)
        scales = poisoned((experts, *each), FP32)
        if by_column:
            scales = poisoned((*each[::-1], experts), FP32, pad=1).permute(2, 1, 0)
        scales[active] = size * _powers((len(active), *each), exact)
    biases = None
    if bias:
        biases = poisoned((experts, n), bias, **placement)
        biases[active] = torch.randn(len(active), n).to(bias)
    return Experts(weight, scales, biases)


def _paired(x: Any) -> Tensor:
    """Return [E, 2I, ...] with each gate row followed by its up row."""
    return placed(bits(x).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).view(x.dtype))


def _stored(w: Experts, shuffled: bool, shuffled_scales: bool, interleaved: bool, as_bytes: bool) -> Experts:
    """Return plain experts in the form that a call takes. The padding of shuffled scales is NaN."""

    def reordered(x: Tensor, chunk_bytes: int) -> Tensor:
        return placed(reference.shuffle_weight(x, chunk_bytes=chunk_bytes, interleave_halves=interleaved))

    weight, scales, _ = w
    if shuffled or interleaved:
        weight = reordered(weight, 16 if shuffled else weight.shape[2] * weight.itemsize)
    if scales is None:
        return Experts(weight, None, w.bias)
    if interleaved and weight.dtype == FP4:
        scales = reordered(scales, scales.shape[2])
    if shuffled_scales:
        rows = bits(scales).flatten(0, 1)
        rows = padded(rows, (0, -rows.shape[1] % 8, 0, -len(rows) % 256), value=0xFF)
        scales = placed(reference.shuffle_scales(rows.view(E8M0)))
    return Experts(bits(weight), bits(scales), w.bias) if as_bytes else Experts(weight, scales, w.bias)


def _some(w: Experts, experts: slice, apart: bool = False) -> Experts:
    """Those that are `apart` get memory, and so strides, of their own."""
    weight, scales = w.weight[experts], None if w.scales is None else w.scales[experts]
    return (
        Experts(placed(weight), None if scales is None else placed(scales))
        if apart
        else Experts(weight, scales)
    )


class Matrices(NamedTuple):
    """What the slack needs to know of w1 or w2. `of` gives an expert's matrix in float64."""

    of: Callable[[int], Tensor]
    bias: Tensor | None
    experts: int
    k: int


def _matrices(w: Experts) -> Matrices:
    def matrix(e: int) -> Tensor:
        if w.scales is None:
            return w.weight[e].double()
        return reference.dequantize(Quantized(w.weight[e], w.scales[e]))

    return Matrices(matrix, w.bias, len(w.weight), w.weight.shape[2] * (2 if w.weight.dtype == FP4 else 1))


def _quantiser(call: Call, static: str) -> Scheme | None:
    group = _GROUPS.get(call.arguments.get("scheme", ""))
    return Scheme(call["w1"].weight.dtype, group, static_scale=call[static]) if group else None


def _sum_slack(a: Tensor, matrix: Tensor, short_sums: bool) -> Tensor:
    slack = sum_roundoff(a.shape[1]) * (a.abs() @ matrix.abs().T)
    return slack + short_sum_slack(a, matrix) if short_sums else slack


def _hidden(
    call: Call,
    w1: Matrices,
    inner: int,
    lists: list[tuple[int, Tensor, Tensor]],
    live: int,
    exact: bool,
    short_sums: bool,
) -> list[Tensor]:
    """Return h for the pairs of `lists`: as the reference has it, at its least and at its most."""
    x, quantiser, dtype = call["x"][:live], _quantiser(call, "x_scale"), call["out"].dtype
    if x.itemsize == 1:
        a = reference.dequantize(Quantized(x, call["x_scale"][:live]))
    else:
        a = reference.dequantize(reference.quantize(x, quantiser)) if quantiser else x.double()
    factors = (
        call["weights"].double() if call.arguments.get("weight_first") else torch.ones(call["ids"].shape)
    )
    sums, slacks = [], []
    for e, t, j in lists:
        matrix, factor = w1.of(e), factors[t, j, None]
        z = a[t] @ matrix.T * factor
        bias = torch.zeros(()) if w1.bias is None else w1.bias[e].double()
        slack = 0.0 if exact else _sum_slack(a[t], matrix, short_sums) * factor.abs()
        sums.append(z + bias)
        slacks.append(slack + 4 * ROUNDOFF * (z.abs() + bias.abs()))

    z, slack = torch.cat(sums), torch.cat(slacks)
    if z.shape[1] == inner:
        z, slack = padded(z, (0, z.shape[1]), value=1.0), padded(slack, (0, z.shape[1]))
    options = {k: v for k, v in call.arguments.items() if k in ("activation", "limit", "beta", "linear_beta")}
    h, moved = activated_between(z, z - slack, z + slack, **options)
    return [rounded(value, dtype) for value in (h, h - moved, h + moved)]


def out_slack(call: Call, w1: Matrices, w2: Matrices, exact: bool, short_sums: bool) -> Tensor:
    """`short_sums` is for NVIDIA's fp8 instructions."""
    out = call["out"]
    total = torch.zeros(out.shape, dtype=torch.float64)
    local = local_ids(call["ids"], w1.experts, call["expert_mask"], call["live_tokens"])
    lists = pairs_by_expert(local)
    if not lists:
        return total
    h, *ends = _hidden(call, w1, w2.k, lists, len(local), exact, short_sums)
    if quantiser := _quantiser(call, "h_scale"):
        codes, scales = code_range(quantiser, *ends)
        ends = [code * spread(scale, h.shape) for code in codes for scale in scales]
        h = reference.dequantize(reference.quantize(h, quantiser))
    doubts = (torch.stack(ends) - h).abs().amax(0)
    if out.dtype == FP16 and not quantiser:  # A row that is scaled into range has coarser subnormal numbers.
        top = (h.abs() + doubts).amax(1, keepdim=True)
        doubts += 2.0**-40 * top * (top > torch.finfo(FP16).max)

    factors = torch.ones(local.shape) if call.arguments.get("weight_first") else call["weights"].abs()
    counts = [len(t) for _, t, _ in lists]
    for (e, t, j), rows, doubt in zip(lists, h.split(counts), doubts.split(counts), strict=True):
        matrix = w2.of(e)
        bias = torch.zeros(()) if w2.bias is None else w2.bias[e].double()
        y = rows @ matrix.T + bias
        # The signs in w2 are independent of h, so by Hoeffding's bound the chance that its errors add up to
        # 8 times their root sum of squares is below 1e-13.
        carried = (doubt @ matrix.abs().T).minimum(8 * (doubt.square() @ matrix.square().T).sqrt())
        slack = carried + _sum_slack(rows.abs() + doubt, matrix, short_sums) + 4 * ROUNDOFF * bias.abs()
        slack = rounding_doubt(y, slack, out.dtype) + sum_roundoff(local.shape[1]) * y.abs()
        total.index_add_(0, t, slack * factors[t, j, None])
    return total


def moe_call(
    fp8_type: Fp8Type,
    tokens: int = 5,
    experts: int = 4,
    top_k: int = 2,
    size: Sequence[int] = (128, 64),
    dtype: torch.dtype = BF16,
    scheme: str = "none",
    codes: torch.dtype | str = "fp8",
    exact: bool | None = None,
    gated: bool = True,
    shuffled: bool = False,
    row_scales: bool = False,
    by_column: bool = False,
    as_bytes: bool = False,
    bias: torch.dtype | None = None,
    static: str = "",
    quantised_x: bool = False,
    x_gain: float = 1.0,
    loud: bool = False,
    in_place: bool = False,
    routing: str | list[int] = "even",
    among: int | None = None,
    skips: bool = False,
    shared: bool = False,
    live: int | None = None,
    pad: int = 0,
    offset: int = 0,
    weight_pad: int = 0,
    **options: Any,
) -> Call:
    """`size` is (D, I), `bias` is a type, and `static` is "x", "h" or "xh". For `codes`, see quant.py.

    `x_gain`, a power of two, multiplies x and divides w1. For the choice of experts, see `make_choices`.
    `loud` takes h and y far past fp16's range, and leaves the result within it.
    fp8 calls are `exact` by default: otherwise Hopper's short sums make the slack as large as the result.
    """
    (hidden, inner), placement = size, {"pad": pad, "offset": offset}
    weight_type = {"none": dtype, "mxfp4": FP4}.get(scheme) or code_type(fp8_type, codes)
    in_fp8 = weight_type.is_floating_point and scheme in _GROUPS
    exact = in_fp8 if exact is None else exact
    inputs = make_choices(tokens, top_k, experts, routing, among, skips, live, pad) | options
    local = local_ids(inputs["ids"], experts, inputs["expert_mask"], inputs["live_tokens"])
    active = [e for e in local.unique().tolist() if e >= 0]
    form = (row_scales, by_column, bias, {"pad": weight_pad, "offset": weight_pad % 2})
    gain, quiet = (2.0**9 if gated else 2.0**14, 2.0**-13) if loud else (1.0, 1.0)
    w2_gain, weight_gain = (quiet, 1.0) if options.get("weight_first") else (1.0, quiet)
    inputs["weights"].mul_(weight_gain)
    if shared:  # It is built as the last expert, and then taken apart.
        active, experts = [*active, experts], experts + 1
    w1 = _experts(
        (experts, inner * (1 + gated), hidden), active, scheme, weight_type, exact, gain / x_gain, *form
    )
    w2 = _experts((experts, hidden, inner), active, scheme, weight_type, False, w2_gain, *form)
    for name, w in {"w1": w1, "w2": w2}.items():
        interleaved = name == "w1" and options.get("interleaved", False)
        parts = (
            {name: _some(w, slice(-1)), f"shared_{name}": _some(w, slice(-1, None), apart=True)}
            if shared
            else {name: w}
        )
        for key, part in parts.items():
            if name == "w1" and options.get("paired_rows", False):
                part = Experts(_paired(part.weight), _paired(part.scales), part.bias)  # noqa: PLW2901
            inputs[key] = _stored(
                part, shuffled, options.get("shuffled_scales", False), interleaved, as_bytes
            )

    x = placed(_tokens((tokens, hidden), scheme, weight_type, exact) * x_gain, dtype, **placement)
    # Static scales make the largest elements saturate.
    x_scale = scalar(2**-5 if exact else 3 / LARGEST_CODE[weight_type]) if "x" in static else None
    h_scale = scalar(3 * gain ** (1 + gated) / LARGEST_CODE[weight_type]) if "h" in static else None
    if quantised_x:
        x, x_scale = reference.quantize(x, Scheme(weight_type, _GROUPS[scheme], static_scale=x_scale))
        x = placed(x, weight_type, **placement)
        x_scale = placed(x_scale.T, pad=1).T if by_column and x_scale.dim() == 2 else placed(x_scale)
        if scheme != "tensor":
            x_scale[len(local) :] = math.nan
    else:
        x[len(local) :], x[len(local) :, ::2] = math.nan, 6e4  # A tensor's scale would ignore NaN alone.
    inputs |= {"x": x, "x_scale": x_scale, "h_scale": h_scale, "scheme": scheme}
    inputs["layout"] = "shuffled" if shuffled else "plain"

    out = x if in_place else poisoned(x.shape, dtype, pad=2 * pad, offset=offset)
    call = Call(tenon.moe, **inputs, out=out)
    plain = call.but()  # Not `call`, which would then hold itself and keep its memory.
    if shared:
        routed = call["ids"].masked_fill(call["ids"] >= experts - 1, -1)
        plain = call.but(
            ids=padded(routed, (0, 1), value=experts - 1), weights=padded(call["weights"], (0, 1), value=1.0)
        )
    value = functools.cache(lambda: reference.moe(**inputs, out_dtype=dtype))
    slack = functools.partial(out_slack, plain, _matrices(w1), _matrices(w2), exact)
    if in_fp8:
        call.with_short_sums = functools.cache(lambda: [Near(out, value(), slack(True))])
    return call.expect_later(lambda _: [Near(out, value(), slack(False))])
