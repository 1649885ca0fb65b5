"""One tensor-parallel rank's share of a decoder layer with MLA and experts, on random weights.

Each sequence has one new token. Attention is absorbed, with fp8 weights for the two absorbed products. The
all-reduces between ranks are left out.
"""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon import Quantized
from tenon._testing.gemm import linear_call, scaled_linear_call
from tenon._testing.memory import BF16, FP32, normal
from tenon._testing.models import LATENT, ROPE, Model
from tenon._testing.rope import make_rotation
from tenon.bench.draw import allocating, own_fp8
from tenon.bench.layers.steps import Attention, Eager, Prepare, Product, Route, RoutedExperts, Step
from tenon.bench.targets import mla, moe_inputs, routing
from tenon.bench.targets.batch import Sequences

_HEAD = 128

Do = Callable[[Step], Any]
"""Runs a step and returns its result."""


class Sizes(NamedTuple):
    """`length` counts the new token. `model` is this rank's share."""

    batch: int
    length: int
    model: Model

    def __str__(self) -> str:
        return f"{self.batch} x {self.length}"


def _linear(ops: ModuleType, x: Tensor | Quantized, weight: Tensor | Quantized) -> Any:
    return (ops.linear if isinstance(weight, Tensor) else ops.scaled_linear)(x, weight)


def _logits(ops: ModuleType, x: Tensor, weight: Tensor) -> Any:
    return tenon.linear(x, weight, out_dtype=torch.float32) if ops is tenon else ops.linear(x, weight)


def _by_head(ops: ModuleType, x: Tensor, weight: Quantized) -> Any:
    """Multiply each head of x [tokens, heads, K] by its own matrix, with no copy to transpose either side."""
    if ops is not tenon:
        return ops.batched_linear(x.transpose(0, 1), weight).transpose(0, 1)
    out = x.new_empty(*x.shape[:2], weight.codes.shape[1])
    tenon.batched_linear(x.transpose(0, 1), weight, out=out.transpose(0, 1))
    return out


def _add_norm(
    ops: ModuleType, x: Tensor, residual: Tensor, weight: Tensor, scheme: tenon.Scheme | None, keep: bool
) -> Any:
    """Return the norm as the products take it, the sum, and if `keep` the norm in bf16."""
    if scheme is None:
        return *ops.add_rms_norm(x, residual, weight), None
    total, normed = torch.empty_like(x), torch.empty_like(x) if keep else None
    codes = ops.rms_norm_quantize(x, weight, scheme, residual=residual, residual_out=total, normed=normed)
    return codes, total, normed


def _paired_norm(
    ops: ModuleType, q: Tensor, kv: Tensor, q_weight: Tensor, kv_weight: Tensor, scheme: tenon.Scheme | None
) -> Any:
    second = tenon.SecondNorm(kv, kv_weight, kv.new_empty(kv.shape))
    normed = q.new_empty(q.shape) if scheme is None else None
    codes = ops.rms_norm_quantize(q, q_weight, scheme, normed=normed, second=second)
    return normed if scheme is None else codes, second.out


class Decoder(abc.ABC):
    """What the models have in common: a layer's weights, its cache and its inputs. Make it `for_timing`."""

    _FP8_CACHE: ClassVar[bool]
    _SCHEME: ClassVar[moe_inputs.Scheme]

    def __init__(self, sizes: Sizes) -> None:
        batch, length, model = sizes
        hidden, q_rank, heads, moe = model.hidden, model.q_rank, model.heads.query, model.moe
        self._model = model
        self._quantizer = tenon.Scheme(own_fp8(), 128, column_major=True) if self._SCHEME == "block" else None
        self._x, self._residual = normal((batch, hidden)), normal((batch, hidden))
        self._mla = allocating(mla.Decode(Sequences(batch, 1, length), heads, self._FP8_CACHE).build())
        self._slots = self._mla["block_table"][:, -1].long() * mla.PAGE + (length - 1) % mla.PAGE
        self._rotation: tenon.Rotation | None = None

        self._input_norm, self._q_norm, self._kv_norm, self._post_norm = map(
            self._norm, (hidden, q_rank, LATENT, hidden)
        )
        weights = model.attention_weights()
        self._down, self._q_up, self._output = (self._dense(*weights[name]) for name in ("qkv_a", "q_b", "o"))
        self._key, self._value = self._absorbed(LATENT, _HEAD), self._absorbed(_HEAD, LATENT)

        self._router = normal((moe.experts, hidden), std=hidden**-0.5)
        self._bias = normal((moe.experts,), FP32, std=0.01)  # Small, to keep routing near uniform.
        self._experts = moe_inputs.shared_layer(moe, self._SCHEME, self._x.device)
        shared = moe.shared * moe.inner
        self._shared_up, self._shared_down = self._dense(2 * shared, hidden), self._dense(hidden, shared)

    def forward(self, do: Do = lambda step: step.run()) -> tuple[Tensor, Tensor]:
        """Return the two tensors whose sum is the layer's result, as the next layer's norm takes them."""
        norm = self._x, self._residual, self._input_norm, self._quantizer, False
        x, residual, _ = do(Step("input norm", _add_norm, *norm))
        heads = self._after_attention(do, self._attention(do, x), x)
        attended = do(Product("output projection", _linear, heads, self._output))

        norm = attended, residual, self._post_norm, self._quantizer, True
        x, residual, normed = do(Step("post-attention norm", _add_norm, *norm))
        normed = x if normed is None else normed
        logits = do(Product("router", _logits, normed, self._router))
        routed = self._routed(do, normed, *do(Route("routing", self._route, logits, self._bias)))
        gate_up = do(Product("shared gate and up", _linear, x, self._shared_up))
        h = do(Step("shared activation", self._activation, gate_up))
        shared = do(Product("shared down", _linear, h, self._shared_down))
        return do(Eager("shared + routed", torch.add, shared, routed)), residual

    def _attention(self, do: Do, x: Tensor | Quantized) -> Tensor:
        down = do(Product("q and kv down", _linear, x, self._down))
        q, kv, k_rope = down.split([self._model.q_rank, LATENT, ROPE], -1)
        q, kv = do(Step("q and kv norms", _paired_norm, q, kv, self._q_norm, self._kv_norm, self._quantizer))
        q = do(Product("q up", _linear, q, self._q_up)).unflatten(-1, (-1, _HEAD + ROPE))
        q_latent = do(Product("absorbed key", _by_head, q[..., :_HEAD], self._key))
        q = do(Prepare((q_latent, q[..., _HEAD:], kv, k_rope), self._rotation, self._mla, self._slots))
        attended = do(Attention("attention", self._mla.but(q_latent=q[..., :LATENT], q_rope=q[..., LATENT:])))
        out: Tensor = do(Product("absorbed value", _by_head, attended, self._value))
        return out.flatten(1)

    def _route(self, ops: ModuleType, logits: Tensor, bias: Tensor) -> Any:
        return ops.route(logits, self._model.moe.top_k, bias=bias, **routing.grouped_rule(self._model.moe))

    def _routed(self, do: Do, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        return do(RoutedExperts("routed experts", self._experts.but(x=x, weights=weights, ids=ids)))

    @abc.abstractmethod
    def _after_attention(self, do: Do, heads: Tensor, x: Any) -> Any:
        """Return the input of the output projection. x is that of the attention block."""

    @abc.abstractmethod
    def _activation(self, ops: ModuleType, gate_up: Tensor) -> Any:
        """Return the input of the shared experts' second product."""

    def _norm(self, width: int) -> Tensor:
        return normal((width,), mean=1, std=0.1)

    def _dense(self, n: int, k: int) -> Any:
        call = (
            scaled_linear_call(own_fp8, 1, n, k, scales="block") if self._quantizer else linear_call(1, n, k)
        )
        return call["weight"]

    def _absorbed(self, n: int, k: int) -> Quantized:
        codes, scale = scaled_linear_call(own_fp8, 1, self._model.heads.query * n, k, scales="none")["weight"]
        return Quantized(codes.view(-1, n, k), scale)


class DeepSeek(Decoder):
    """Block fp8 throughout, but for a bf16 router and cache."""

    _FP8_CACHE, _SCHEME = False, "block"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        rotation = make_rotation(sizes.batch, ROPE, BF16, rows=sizes.length, style="gptj")
        self._rotation = rotation._replace(positions=self._mla["kv_lens"].long() - 1)

    def _after_attention(self, do: Do, heads: Tensor, x: Any) -> Any:
        return do(Step("quantise", lambda ops, heads: ops.quantize(heads, self._quantizer), heads))

    def _activation(self, ops: ModuleType, gate_up: Tensor) -> Any:
        return ops.gated_activation_quantize(gate_up, self._quantizer)


class Kimi(Decoder):
    """An MLA layer of Kimi-K3: no RoPE, a gate on the heads, and routed experts in a narrower latent space.

    Dense weights are bf16, and every rank holds the latent projections whole. A plain residual stands in for
    the model's attention over earlier layers.
    """

    _FP8_CACHE, _SCHEME = True, "mxfp4"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        model = sizes.model
        self._gate = self._dense(model.heads.query * _HEAD, model.hidden)
        self._latent_down = self._dense(model.moe.hidden, model.hidden)
        self._latent_norm = self._norm(model.moe.hidden)
        self._latent_up = self._dense(model.hidden, model.moe.hidden)

    def _after_attention(self, do: Do, heads: Tensor, x: Any) -> Any:
        gate = do(Product("gate projection", _linear, x, self._gate))
        return do(Eager("gating", lambda heads, gate: heads * gate.sigmoid(), heads, gate))

    def _routed(self, do: Do, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        x = super()._routed(do, do(Product("latent down", _linear, x, self._latent_down)), weights, ids)
        x = do(
            Step("latent norm", lambda ops, *arguments: ops.rms_norm(*arguments, 1e-6), x, self._latent_norm)
        )
        return do(Product("latent up", _linear, x, self._latent_up))

    def _activation(self, ops: ModuleType, gate_up: Tensor) -> Any:
        return ops.gated_activation(gate_up, **moe_inputs.SITU)
