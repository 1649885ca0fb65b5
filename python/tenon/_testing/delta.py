"""Builds calls of the gated delta rule. A state that a call must not read holds NaN."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tenon
from tenon import Checkpoints, Decay, GatedNorm, ShortConv, reference
from tenon._testing.attention import starts
from tenon._testing.cache import make_heads
from tenon._testing.call import Call
from tenon._testing.gate import gate_roundoff
from tenon._testing.judge import Near, Same, rms, sum_roundoff
from tenon._testing.memory import BF16, FP32, TIMING, amplify, int32, normal, placed, poisoned
from tenon.ops.gate import GateFunction
from tenon.reference._numbers import bits

# Errors of the recurrence, over the size of its terms. Each token passes through a few roundings, and the
# rule itself wears old errors away. A prefill's chunks have bf16 operands. These are for the worst element of
# millions.
STEP_ERROR, CHUNK_ERROR = 2.0**-18, 2.0**-5


def delta_expectations(call: Call, std: float = 1.0) -> Iterator[Near | Same]:
    """`std` is that of v, which the terms have even where the results cancel."""
    given: dict[str, Any] = dict.fromkeys(("slots", "conv", "norm", "scale")) | call.without("out")
    before, conv, norm = call["state"].double(), given["conv"], given["norm"]
    state, history = before.clone(), conv and conv.state.clone()
    given |= {"state": state, "conv": conv and conv._replace(state=history), "norm": None}
    value = reference.gated_delta_rule(**given)
    if conv:
        yield Same(conv.state, history)

    slots, (tokens, _, size) = given["slots"], call["q"].shape
    drafts = slots is not None and slots.dim() == 2
    error = STEP_ERROR if drafts or tokens <= len(state if slots is None else slots) else CHUNK_ERROR
    terms = (
        std * given.get("beta_scale", 1.0) * (0.25 + 2 * size**-0.5)
    )  # A key of few elements has large ones.
    state[(bits(state) == bits(before)).flatten(1).all(1)] = math.nan
    yield Near(call["state"], state, error * (state.abs() + rms(state) + terms))

    scale = size**-0.5 if given["scale"] is None else abs(given["scale"])
    slack = error * (value.abs() + rms(value) + scale * terms)
    if norm:
        spread = (rms(value).square() + norm.eps).sqrt()
        gain = reference.gated_rms_norm(
            torch.ones(value.shape), norm.gate, norm.weight, 0, function=norm.function
        )
        gain = gain.nan_to_num() / spread
        slack = gain.abs() * (
            slack + value.abs() * (rms(slack) / spread + sum_roundoff(size) + gate_roundoff(norm.gate))
        )
        value = value * gain
    yield Near(call["out"], value, slack)


def _gates(
    kind: str, tokens: int, heads: int, size: int, dtype: torch.dtype, weights: torch.dtype, **placement: int
) -> tuple[Tensor, Decay | None]:
    """Heads range from those that forget within a token to those that hardly do."""
    shape = (heads,) if kind in ("gdn", "head") else (heads, size)
    if kind in ("head", "column"):
        return placed(-torch.randn(tokens, *shape).mul(2).sub(3).exp(), FP32, **placement), None
    a_log = placed(torch.rand(heads) * (1 if kind == "bounded" else math.log(16)), FP32)
    decay = Decay(a_log, normal(shape, weights, mean=-4, std=2), -5.0 if kind == "bounded" else 0.0)
    return normal((tokens, *shape), dtype, **placement), decay


def _slot_table(count: int, columns: int, padding: bool) -> Tensor:
    """Return distinct, scattered slots [count, columns]. With `padding`, the odd rows are null or outside."""
    table = (torch.randperm(count * columns + (not TIMING.get()))[: count * columns] + 1).view(count, columns)
    if padding:
        table[1::2] = torch.tensor([0, -1, 2**31 - 1, -(2**31)])[torch.arange(count // 2) % 4, None]
    return table.int()


def delta_call(
    lens: Sequence[int] = (1, 1),
    heads: tuple[int, int] = (1, 2),
    size: tuple[int, int] = (128, 128),
    dtype: torch.dtype = BF16,
    state_dtype: torch.dtype = FP32,
    gates: str = "gdn",
    weights: torch.dtype = FP32,
    conv: bool | str = True,
    norm: GateFunction | None = "silu",
    ragged: bool = False,
    slots: bool = True,
    padding: bool = False,
    fresh: bool | str = False,
    drafts: int = 0,
    checkpoints: bool = False,
    spare_tokens: int = 0,
    qkv: bool = True,
    std: float = 1.0,
    pad: int = 0,
    offset: int = 0,
    state_pad: int = 0,
    **options: Any,
) -> Call:
    """`heads` is (Hk, Hv) and `size` (K, V). `conv` is True, or "transposed" for vLLM's other layout.

    `gates` is "gdn", "kda" or "bounded", or "head" or "column" for a finished log decay. `weights` is the
    type of the parameters. With `fresh`, the even sequences have no state, or "all". `drafts` is the number
    of columns of slots.
    """
    placement, count, tokens = {"pad": pad, "offset": offset}, len(lens), sum(lens) + spare_tokens
    q, k, v = make_heads(tokens, [heads[0], *heads], [size[0], *size], dtype, qkv, **placement)
    amplify(v, std)
    if not options.get("l2_norm", True):
        for x in (q, k):
            x.copy_(torch.nn.functional.normalize(x.float(), dim=-1))
    a, decay = _gates(gates, tokens, heads[1], size[0], dtype, weights, **placement)
    b = normal((tokens, heads[1]), dtype, **placement)
    if not options.get("sigmoid_beta", True):
        b.sigmoid_()

    columns = max(drafts, 1) + checkpoints
    table = _slot_table(count, columns, padding) if slots else torch.arange(count)[:, None]
    accepted = torch.randint(1, max(drafts, 1) + 1, (count,))
    resumes = (
        (torch.arange(count) % 2 == 1) & (fresh != "all") if fresh else torch.ones(count, dtype=torch.bool)
    )
    slot_count = count * columns + 2 if slots else count
    reads = resumes & (table[:, 0] >= slots) & (table[:, 0] < slot_count)
    state = poisoned((slot_count, heads[1], size[1], size[0]), state_dtype, pad=state_pad, offset=offset)
    for slot in table[torch.arange(count), accepted - 1][reads].tolist():
        state[slot] = torch.randn(state.shape[1:]) * (std / 2)

    if conv:
        shape = (slot_count, 2 + max(drafts, 1), 2 * heads[0] * size[0] + heads[1] * size[1])
        history = (
            poisoned((shape[0], shape[2], shape[1]), dtype).mT
            if conv == "transposed"
            else poisoned(shape, dtype, pad=state_pad)
        )
        history[table[:, 0][reads].long()] = torch.randn(int(reads.sum()), *shape[1:]).to(dtype)
        options["conv"] = ShortConv(normal((shape[2], 4), weights, std=0.5), history)
    if norm:
        gate, gain = normal(v.shape, dtype, std=2, **placement), normal(size[1:], weights, offset=offset)
        options["norm"] = GatedNorm(gate, gain, 1e-5, norm)
    if slots:
        options["slots"] = placed(table[:, :drafts] if drafts else table[:, 0])
    if drafts:
        options["accepted"] = placed(accepted.int())
    if checkpoints:
        offsets = [32 * int(torch.randint(min(n // 32, 1), n // 32 + 1, ())) for n in lens]
        options["checkpoints"] = Checkpoints(int32(offsets), placed(table[:, -1]))
    call = Call(
        tenon.gated_delta_rule,
        *(q, k, v, a, b, state),
        cu_seqlens=starts(lens) if ragged or spare_tokens or len(set(lens)) != 1 else None,
        has_state=placed(resumes.to(torch.uint8)) if fresh else None,
        decay=decay,
        out=poisoned(v.shape, dtype, **placement),
        **options,
    )
    return call.expect_later(lambda call: delta_expectations(call, std))
