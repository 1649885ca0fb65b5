"""The parts of a decoder layer, on Tenon's operators.

Each is built from the transformers module that it stands for and shares that module's weights. They are
plain objects, because calling an `nn.Module` costs as much as a small kernel. To serve another kind of
attention or MLP, add its class to ATTENTIONS or MLPS.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import activations
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import tenon
from tenon.ops.activation import Activation
from tenon.transformers._linear import Input, make_linear
from tenon.transformers._step import Step


class Attention(Protocol):
    """Maps x [T, hidden] to the like. `cache` has a tensor [blocks, page, *shape] for each cache shape."""

    cache_shapes: Sequence[tuple[int, ...]]
    scheme: tenon.Scheme | None

    def __call__(self, x: Input, step: Step, cache: Sequence[Tensor]) -> Tensor: ...


class Mlp(Protocol):
    """Maps x [T, hidden] to the like. `scheme` is that of the `Linear` which reads x."""

    scheme: tenon.Scheme | None

    def __call__(self, x: Input, step: Step) -> Tensor: ...


class Norm:
    """RMSNorm of the residual stream."""

    def __init__(self, module: Any) -> None:
        self._weight = module.weight.detach()
        self._eps = module.variance_epsilon
        self._width = len(self._weight)

    def __call__(self, update: Tensor | None, step: Step) -> Tensor:
        """Add `update` to the residual stream in place, and return the norm of the sum."""
        residual = step.hidden
        out = step.scratch("normed", self._width)
        if update is None:
            tenon.rms_norm(residual, self._weight, self._eps, out=out)
        else:
            tenon.add_rms_norm(update, residual, self._weight, self._eps, out=out, residual_out=residual)
        return out

    def for_linear(self, update: Tensor | None, step: Step, scheme: tenon.Scheme | None) -> Input:
        """The same, quantised in the one launch if there is a scheme."""
        if scheme is None:
            return self(update, step)
        x, residual = (step.hidden, None) if update is None else (update, step.hidden)
        out = step.scratch_quantized(self._width, scheme)
        quantized = tenon.rms_norm_quantize(
            x, self._weight, scheme, self._eps, residual=residual, residual_out=residual, out=out
        )
        assert quantized is not None
        return quantized


class GroupedAttention:
    """Grouped-query attention with RoPE, and optionally a sliding window and a norm of each q and k head."""

    def __init__(self, module: Any) -> None:
        self._qkv = make_linear([module.q_proj, module.k_proj, module.v_proj])
        self._output = make_linear([module.o_proj])
        self.scheme = self._qkv.scheme
        self._head_size = module.head_dim
        self._heads = module.q_proj.out_features // module.head_dim
        self._kv_heads = module.k_proj.out_features // module.head_dim
        self._scale = module.scaling
        self.cache_shapes: Sequence[tuple[int, ...]] = [(self._kv_heads, self._head_size)] * 2

        self._q_norm, self._k_norm, self._norm_eps = None, None, 0.0
        if isinstance(module, qwen3.Qwen3Attention):
            self._q_norm, self._k_norm = module.q_norm.weight.detach(), module.k_norm.weight.detach()
            self._norm_eps = module.q_norm.variance_epsilon

        # transformers counts the query's own token in the window. Llama ignores the config's entry.
        owner = module.config if isinstance(module, mistral.MistralAttention) else module
        window = getattr(owner, "sliding_window", None)
        self._window = (-1 if window is None else window - 1, -1)

    def __call__(self, x: Input, step: Step, cache: Sequence[Tensor]) -> Tensor:
        heads, kv_heads, size = self._heads, self._kv_heads, self._head_size
        qkv, q, k, v = step.scratch_heads("qkv", size, (heads, kv_heads, kv_heads))
        attended, attended_heads = step.scratch_heads("attended", size, (heads,))
        pages = tenon.KvCache(cache[0], cache[1])
        self._qkv(x, step, qkv)
        tenon.rope_and_cache(
            q,
            k,
            v,
            step.rotation,
            pages,
            step.slots,
            q_norm_weight=self._q_norm,
            k_norm_weight=self._k_norm,
            norm_eps=self._norm_eps,
            q_out=q,
        )
        tenon.paged_attention(
            q,
            pages,
            step.block_table,
            step.kv_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            max_query_len=step.max_query_len,
            scale=self._scale,
            window=self._window,
            out=attended_heads,
        )
        return self._output(attended, step, step.scratch("update", self._output.width))


class GatedMlp:
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, module: Any) -> None:
        self._gate_up = make_linear([module.gate_proj, module.up_proj])
        self._down = make_linear([module.down_proj])
        self.scheme = self._gate_up.scheme
        self._activation = ACTIVATIONS[type(module.act_fn)]

    def __call__(self, x: Input, step: Step) -> Tensor:
        width = self._gate_up.width
        gate_up = self._gate_up(x, step, step.scratch("gate_up", width))
        gated: Input
        if (scheme := self._down.scheme) is None:
            gated = tenon.gated_activation(gate_up, self._activation, out=step.scratch("gated", width // 2))
        else:
            out = step.scratch_quantized(width // 2, scheme)
            gated = tenon.gated_activation_quantize(gate_up, scheme, self._activation, out=out)
        return self._down(gated, step, step.scratch("update", self._down.width))


ACTIVATIONS: dict[type, Activation] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
}

ATTENTIONS: dict[type, Callable[[Any], Attention]] = {
    llama.LlamaAttention: GroupedAttention,
    mistral.MistralAttention: GroupedAttention,
    qwen2.Qwen2Attention: GroupedAttention,
    qwen3.Qwen3Attention: GroupedAttention,
}

MLPS: dict[type, Callable[[Any], Mlp]] = {
    llama.LlamaMLP: GatedMlp,
    mistral.MistralMLP: GatedMlp,
    qwen2.Qwen2MLP: GatedMlp,
    qwen3.Qwen3MLP: GatedMlp,
}
