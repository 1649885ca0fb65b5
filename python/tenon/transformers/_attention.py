"""Grouped-query attention on the paged cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.llama4.modeling_llama4 import Llama4TextAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

import tenon
from tenon.transformers._blocks import epsilon_of
from tenon.transformers._gemm import Input, make_linear
from tenon.transformers._pages import PAGE
from tenon.transformers._step import Batch, Step


def layer_type(config: Any, index: int) -> str | None:
    """Return the kind of mask that transformers gives the layer at this place in the stack."""
    kinds = getattr(config, "layer_types", None) or ()
    return kinds[index] if index < len(kinds) else None


def _window_of(module: Any, index: int) -> int | None:
    """Read the window where transformers does: its masks go by the config, FlashAttention by the module."""
    config = module.config
    if isinstance(module, LlamaAttention | Llama4TextAttention):
        return None
    if (
        isinstance(module, Qwen2Attention | Qwen3Attention)
        and layer_type(config, index) != "sliding_attention"
    ):
        return None
    flash = "flash" in (config._attn_implementation or "") and hasattr(module, "sliding_window")
    window: int | None = getattr(module if flash else config, "sliding_window", None)
    return window


class GroupedAttention:
    """Grouped-query attention with RoPE, and optionally a sliding window and a norm of each q and k head."""

    def __init__(self, module: Any, index: int, _like: Tensor) -> None:
        self._qkv = make_linear([module.q_proj, module.k_proj, module.v_proj])
        self._output = make_linear([module.o_proj])
        self.scheme = self._qkv.scheme
        self._head_size = module.head_dim
        self._heads = module.q_proj.out_features // module.head_dim
        self._kv_heads = module.k_proj.out_features // module.head_dim
        self._scale = module.scaling
        self.cache_shapes: Sequence[tuple[int, ...]] = [(self._kv_heads, self._head_size)] * 2

        self._q_norm, self._k_norm, self._norm_eps = None, None, 0.0
        if hasattr(module, "q_norm"):
            self._q_norm, self._k_norm = module.q_norm.weight.detach(), module.k_norm.weight.detach()
            self._norm_eps = module.q_norm.variance_epsilon

        window = _window_of(module, index)  # It counts the query's own token.
        self._window = (-1 if window is None else window - 1, -1)

    def __call__(self, x: Input, step: Step, cache: Sequence[Tensor]) -> Tensor:
        heads, kv_heads, size = self._heads, self._kv_heads, self._head_size
        qkv, q, k, v = step.scratch_heads("qkv", size, (heads, kv_heads, kv_heads))
        attended, attended_heads = step.scratch_heads("attended", size, (heads,))
        pages = tenon.KvCache(cache[0], cache[1])
        self._qkv(x, step, qkv)
        self._prepare(q, k, v, step.rotation, pages, step)
        batch = self._batch(step)
        tenon.paged_attention(
            q,
            pages,
            batch.block_table,
            batch.kv_lens,
            cu_seqlens_q=batch.cu_seqlens_q,
            max_query_len=batch.max_query_len,
            scale=self._scale,
            window=self._window,
            out=attended_heads,
        )
        return self._output(attended, step, step.scratch("update", self._output.width))

    def _prepare(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: tenon.Rotation, pages: tenon.KvCache, step: Step
    ) -> None:
        """Finish q in place, and cache k and v."""
        tenon.rope_and_cache(
            q,
            k,
            v,
            rotation,
            pages,
            step.slots,
            q_norm_weight=self._q_norm,
            k_norm_weight=self._k_norm,
            norm_eps=self._norm_eps,
            q_out=q,
        )

    def _batch(self, step: Step) -> Batch:
        return step.batch


class Llama4Attention(GroupedAttention):
    """Adds Llama-4's layers without RoPE and their temperature, its weightless q/k norm, and its chunks."""

    def __init__(self, module: Any, index: int, like: Tensor) -> None:
        super().__init__(module, index, like)
        config = module.config
        self._rotates = module.use_rope
        self._tempers = module.attn_temperature_tuning
        self._floor_scale, self._attn_scale = module.floor_scale, module.attn_scale
        chunked = layer_type(config, index) == "chunked_attention"
        self._chunk = config.attention_chunk_size if chunked else None
        if hasattr(module, "qk_norm"):  # It follows RoPE, but a rotation keeps a head's length.
            self._q_norm = self._k_norm = like.new_ones(self._head_size)
            self._norm_eps = epsilon_of(module.qk_norm)

    def _prepare(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: tenon.Rotation, pages: tenon.KvCache, step: Step
    ) -> None:
        if self._rotates:
            super()._prepare(q, k, v, rotation._replace(style="gptj"), pages, step)
            return
        tenon.write_cache(k, v, pages, step.slots)
        if self._tempers:
            q.mul_(step.shared(("temperature", self._floor_scale, self._attn_scale), self._temperature))

    def _temperature(self, step: Step) -> Tensor:
        floors: Tensor = (step.offsets + 1).div(self._floor_scale, rounding_mode="floor")
        return floors.float().log1p_().mul_(self._attn_scale).add_(1).view(-1, 1, 1)

    def _batch(self, step: Step) -> Batch:
        return step.batch if self._chunk is None else step.shared(("chunks", self._chunk), self._chunks)

    def _chunks(self, step: Step) -> Batch:
        """A token sees only its own chunk, so each chunk with new tokens becomes a sequence of its own."""
        size, (table, kv_lens, cu_seqlens_q, longest) = self._chunk, step.batch
        assert size is not None
        if step.spans is None:
            firsts = step.offsets - step.offsets % size
            kv_lens = (kv_lens - firsts).int()
        else:
            pieces = [
                (row, first, max(first, span.start), min(first + size, span.stop))
                for row, span in enumerate(step.spans)
                for first in range(span.start - span.start % size, span.stop, size)
            ]
            rows, firsts, _, stops = step.offsets.new_tensor(pieces).view(-1, 4).unbind(1)
            counts = [stop - start for _, _, start, stop in pieces]
            cu_seqlens_q = kv_lens.new_tensor([0, *itertools.accumulate(counts)])
            table, kv_lens, longest = table[rows], (stops - firsts).int(), max(counts, default=0)
        width = table.shape[1]
        pages = firsts[:, None] // PAGE + torch.arange(min(width, size // PAGE), device=table.device)
        return Batch(table.gather(1, pages.clamp_(max=width - 1)), kv_lens, cu_seqlens_q, longest)
