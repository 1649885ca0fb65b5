"""What an eager call costs the host, on tensors so small that the work does not count."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tenon._testing.activation import activation_call
from tenon._testing.attention import varlen_call
from tenon._testing.call import Call
from tenon._testing.gemm import linear_call
from tenon._testing.judge import Near
from tenon._testing.norm import layer_norm_call, rms_norm_call
from tenon.bench.check import Check, check_rows
from tenon.bench.target import Peer, Run, Setup, Target, Work

_ROWS = 2, 128


class Operator(NamedTuple):
    """`counterpart` binds PyTorch's way to the result of the call that `build` draws."""

    name: str
    build: Callable[[], Call]
    counterpart: Callable[[Call], Run]

    def __str__(self) -> str:
        return self.name

    def work(self) -> Work:
        size = 2 * _ROWS[0] * _ROWS[1]
        return Work(size, size)

    def draw(self, count: int, device: torch.device) -> list["Inputs"]:
        with device:
            return [Inputs(self, self.build()) for _ in range(count)]


class Inputs(NamedTuple):
    operator: Operator
    call: Call

    def bind(self) -> Run:
        """Like PyTorch's, the call allocates its result."""
        return functools.partial(self.call.operator, **self.call.without("out"))

    def judge(self, thorough: bool) -> Check:
        [expected] = self.call.expectations
        assert isinstance(expected, Near)
        return lambda out, slack: check_rows(
            "out", out.view_as(expected.tensor), torch.as_tensor(expected.value)
        )


def _linear(call: Call) -> Run:
    return functools.partial(functional.linear, call["x"], call["weight"])


def _rms_norm(call: Call) -> Run:
    return functools.partial(functional.rms_norm, call["x"], _ROWS[1:], call["weight"], 1e-6)


def _layer_norm(call: Call) -> Run:
    return functools.partial(functional.layer_norm, call["x"], _ROWS[1:], call["weight"], call["bias"])


def _gated_activation(call: Call) -> Run:
    def run(x: Tensor = call["x"]) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    return run


def _attention(call: Call) -> Run:
    """One sequence with one head is the same in PyTorch's layout."""
    q, k, v = (call[name].view(1, 1, *_ROWS) for name in "qkv")
    return functools.partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)


_ONE_HEAD: dict[str, Any] = {"heads": (1, 1), "size": _ROWS[1], "max_query_len": _ROWS[0], "lse": False}
_SETUP = Setup(
    [
        Operator("linear", lambda: linear_call(_ROWS[0], 16, _ROWS[1]), _linear),
        Operator("rms_norm", lambda: rms_norm_call(_ROWS), _rms_norm),
        Operator("layer_norm", lambda: layer_norm_call(_ROWS), _layer_norm),
        Operator("gated_activation", lambda: activation_call(_ROWS), _gated_activation),
        Operator("varlen_attention", lambda: varlen_call(_ROWS[:1], causal=True, **_ONE_HEAD), _attention),
    ],
    Peer("PyTorch eager", lambda inputs: inputs.operator.counterpart(inputs.call)),
)

_DESCRIPTION = "the host's time for an eager call on 2 x 128"
TARGETS = [Target("eager", _DESCRIPTION, _SETUP, _SETUP, floor=1 / 1.2, cliff=True, on_host=True)]
