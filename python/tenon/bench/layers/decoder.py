"""One tensor-parallel rank's share of a decoder layer, on random weights.

Each sequence has one new token. The all-reduces between ranks are left out.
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
from tenon.bench.targets import attention, mla, moe_inputs, routing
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
    """A layer's weights, its cache and its inputs: attention and an MLP, each after a norm.

    Make it `for_timing`.
    """

    _SCHEME: ClassVar[Any]  # The experts' scheme, or "token"

    def __init__(self, sizes: Sizes) -> None:
        self._model = model = sizes.model
        self._quantizer = {
            "token": tenon.Scheme(own_fp8()),
            "block": tenon.Scheme(own_fp8(), 128, column_major=True),
        }.get(self._SCHEME)
        self._x, self._residual = (normal((sizes.batch, model.hidden)) for _ in range(2))
        self._input_norm, self._post_norm = self._norm(model.hidden), self._norm(model.hidden)
        self._output = self._dense(*model.attention_weights()["o"])

    def forward(self, do: Do = lambda step: step.run()) -> tuple[Tensor, Tensor]:
        """Return the two tensors whose sum is the layer's result, as the next layer's norm takes them."""
        norm = self._x, self._residual, self._input_norm, self._quantizer, False
        x, residual, _ = do(Step("input norm", _add_norm, *norm))
        heads = self._after_attention(do, self._attention(do, x), x)
        attended = do(Product("output projection", _linear, heads, self._output))

        norm = attended, residual, self._post_norm, self._quantizer, self._model.moe.experts > 0
        x, residual, normed = do(Step("post-attention norm", _add_norm, *norm))
        return self._mlp(do, x, x if normed is None else normed), residual

    @abc.abstractmethod
    def _attention(self, do: Do, x: Tensor | Quantized) -> Any:
        """Return the heads of each token in a row."""

    @abc.abstractmethod
    def _mlp(self, do: Do, x: Tensor | Quantized, normed: Tensor) -> Any:
        """Where there are experts, `normed` is x in bf16."""

    def _after_attention(self, do: Do, heads: Tensor, x: Any) -> Any:
        """Return the input of the output projection. x is that of the attention block."""
        return do(Step("quantise", lambda ops, heads: ops.quantize(heads, self._quantizer), heads))

    def _gated_mlp(self, do: Do, name: str, x: Tensor | Quantized, gate_up: Any, down: Any) -> Any:
        h = do(Product(f"{name} gate and up", _linear, x, gate_up))
        h = do(Step(f"{name} activation", self._activation, h))
        return do(Product(f"{name} down", _linear, h, down))

    def _activation(self, ops: ModuleType, gate_up: Tensor) -> Any:
        return ops.gated_activation_quantize(gate_up, self._quantizer)

    def _norm(self, width: int) -> Tensor:
        return normal((width,), mean=1, std=0.1)

    def _dense(self, n: int, k: int) -> Any:
        if self._quantizer is None:
            return linear_call(1, n, k)["weight"]
        scales = "block" if self._SCHEME == "block" else "weight"
        return scaled_linear_call(own_fp8, 1, n, k, scales=scales)["weight"]


class Qwen3(Decoder):
    """A dense layer with a scale for each row of fp8. `kv` is vLLM's packed cache, and gains `slots`."""

    _SCHEME = "token"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        (batch, length, model), page = sizes, attention.PAGE
        size, weights = model.heads.key_size, model.weights()
        self._qkv, self._up, self._down = (self._dense(*weights[name]) for name in ("qkv", "gate_up", "down"))
        self._head_norms = {f"{side}_norm_weight": self._norm(size) for side in "qk"}
        self.kv = normal((batch * length // page, model.heads.kv, page, 2 * size))
        self._table = torch.randperm(len(self.kv)).int().view(batch, -1)
        positions = length - 1 - torch.arange(batch)
        self._lengths, self.slots = positions.int() + 1, self._table[:, -1] * page + positions % page
        self._rotation = make_rotation(batch, size, FP32, rows=length)._replace(positions=positions)

    def _attention(self, do: Do, x: Tensor | Quantized) -> Any:
        heads, kv_heads, size, _ = self._model.heads
        qkv = do(Product("qkv", _linear, x, self._qkv)).split(
            [n * size for n in (heads, kv_heads, kv_heads)], -1
        )
        return do(Step("attention", self._attend, *(part.unflatten(-1, (-1, size)) for part in qkv)))

    def _attend(self, ops: ModuleType, q: Tensor, k: Tensor, v: Tensor) -> Any:
        keys, values = self.kv.chunk(2, -1)
        cache = tenon.KvCache(keys, values, "hnd")
        q = ops.rope_and_cache(q, k, v, self._rotation, cache, self.slots, **self._head_norms)
        return ops.paged_attention(q, cache, self._table, self._lengths).flatten(1)

    def _mlp(self, do: Do, x: Tensor | Quantized, normed: Tensor) -> Any:
        return self._gated_mlp(do, "MLP", x, self._up, self._down)


class MlaMoe(Decoder):
    """MLA and experts. Attention is absorbed, with fp8 weights for the two absorbed products."""

    _FP8_CACHE: ClassVar[bool]

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        batch, length, model = sizes
        hidden, heads, moe = model.hidden, model.heads.query, model.moe
        self._mla = allocating(mla.Decode(Sequences(batch, 1, length), heads, self._FP8_CACHE).build())
        self._slots = self._mla["block_table"][:, -1].long() * mla.PAGE + (length - 1) % mla.PAGE
        self._rotation: tenon.Rotation | None = None

        self._q_norm, self._kv_norm = self._norm(model.q_rank), self._norm(LATENT)
        self._down, self._q_up = (self._dense(*model.attention_weights()[name]) for name in ("qkv_a", "q_b"))
        self._key, self._value = self._absorbed(LATENT, _HEAD), self._absorbed(_HEAD, LATENT)

        self._router = normal((moe.experts, hidden), std=hidden**-0.5)
        self._bias = normal((moe.experts,), FP32, std=0.01)  # Small, to keep routing near uniform.
        self._experts = moe_inputs.shared_layer(moe, self._SCHEME, self._x.device)
        shared = moe.shared * moe.inner
        self._shared = self._dense(2 * shared, hidden), self._dense(hidden, shared)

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

    def _mlp(self, do: Do, x: Tensor | Quantized, normed: Tensor) -> Any:
        logits = do(Product("router", _logits, normed, self._router))
        routed = self._routed(do, normed, *do(Route("routing", self._route, logits, self._bias)))
        shared = self._gated_mlp(do, "shared", x, *self._shared)
        return do(Eager("shared + routed", torch.add, shared, routed))

    def _route(self, ops: ModuleType, logits: Tensor, bias: Tensor) -> Any:
        return ops.route(logits, self._model.moe.top_k, bias=bias, **routing.grouped_rule(self._model.moe))

    def _routed(self, do: Do, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        return do(RoutedExperts("routed experts", self._experts.but(x=x, weights=weights, ids=ids)))

    def _absorbed(self, n: int, k: int) -> Quantized:
        codes, scale = scaled_linear_call(own_fp8, 1, self._model.heads.query * n, k, scales="none")["weight"]
        return Quantized(codes.view(-1, n, k), scale)


class DeepSeek(MlaMoe):
    """Block fp8 throughout, but for a bf16 router and cache."""

    _FP8_CACHE, _SCHEME = False, "block"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        rotation = make_rotation(sizes.batch, ROPE, BF16, rows=sizes.length, style="gptj")
        self._rotation = rotation._replace(positions=self._mla["kv_lens"].long() - 1)


class Kimi(MlaMoe):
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
