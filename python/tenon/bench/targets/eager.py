"""What an eager call costs the host, on tensors so small that the work does not count."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

import tenon
from tenon._testing.activation import activation_call
from tenon._testing.attention import varlen_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tenon.bench.check import Check, check_rows, expected_of
from tenon.bench.draw import allocating
from tenon.bench.target import Peer, Run, Setup, Target, Work

_ROWS = 2, 128


class Operator(NamedTuple):
    name: str
    builder: Callable[[], Call]

    def __str__(self) -> str:
        return self.name

    def work(self) -> Work:
        size = 2 * _ROWS[0] * _ROWS[1]
        return Work(size, size)

    def build(self) -> Call:
        return allocating(self.builder())

    def judge(self, call: Call, thorough: bool) -> Check:
        expected = expected_of(call)
        return lambda out, slack: check_rows("out", out.view_as(expected), expected)


def _gated_activation(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _counterpart(call: Call) -> Run:
    """Bind PyTorch's way to the call's result."""
    match call.operator:
        case tenon.linear:
            return functools.partial(functional.linear, call["x"], call["weight"])
        case tenon.rms_norm:
            return functools.partial(functional.rms_norm, call["x"], _ROWS[1:], call["weight"], 1e-6)
        case tenon.layer_norm:
            return functools.partial(
                functional.layer_norm, call["x"], _ROWS[1:], call["weight"], call["bias"]
            )
        case tenon.gated_activation:
            return functools.partial(_gated_activation, call["x"])
    q, k, v = (call[name].view(1, 1, *_ROWS) for name in "qkv")  # One sequence with one head
    return functools.partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)


_ONE_HEAD: dict[str, Any] = {"heads": (1, 1), "size": _ROWS[1], "max_query_len": _ROWS[0]}
_SETUP = Setup(
    [
        Operator("linear", lambda: linear_call(_ROWS[0], 16, _ROWS[1])),
        Operator("rms_norm", lambda: rms_norm_call(_ROWS)),
        Operator("layer_norm", lambda: layer_norm_call(_ROWS)),
        Operator("gated_activation", lambda: activation_call(_ROWS)),
        Operator("varlen_attention", lambda: varlen_call(_ROWS[:1], causal=True, **_ONE_HEAD)),
    ],
    Peer("PyTorch eager", _counterpart),
)

_DESCRIPTION = "the host's time for an eager call on 2 x 128"
TARGETS = [Target("eager", _DESCRIPTION, _SETUP, _SETUP, floor=1 / 1.2, cliff=True, on_host=True)]
