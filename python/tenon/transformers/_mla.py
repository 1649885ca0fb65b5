"""DeepSeek's multi-head latent attention, on a cache of rows [latent | rope].

A head's key is [W_UK latent | rope] and its value W_UV latent. Decode takes the absorbed form: W_UK moves to
the query and W_UV to the result, so attention reads the cache as it is. Prefill forms the keys and values,
because a pair of tokens then costs 192 + 128 products rather than 576 + 512.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

import tenon
from tenon.transformers._gemm import Input, make_linear
from tenon.transformers._pages import PAGE, slots_of
from tenon.transformers._quantized import QuantizedLinear, fp8_type
from tenon.transformers._step import Step
from tenon.transformers._weights import fuse

_MOST_ABSORBED = 8  # So few new tokens a sequence, as in checking a draft, do not repay forming the keys.
_CONTEXT_CHUNK = 4096  # Cached tokens expanded at a time: 448 MiB of keys and values at 128 heads


def is_mla(module: object) -> bool:
    """Say whether this is a module of latent attention."""
    return isinstance(module, DeepseekV2Attention | DeepseekV3Attention)


def census_note(model: nn.Module) -> str | None:
    """Return a line that owns up to the products which PyTorch does for this model, if there are any."""
    layers = sum(type(module.kv_b_proj) is nn.Linear for module in model.modules() if is_mla(module))
    if layers == 0:
        return None
    return (
        f"W_UK and W_UV are applied by torch.bmm, {2 * layers} calls a decode step. "
        "On a GPU those are among PyTorch's rows; on the CPU they are not in the table."
    )


def _context_chunks(step: Step) -> list[tuple[Tensor, Tensor]]:
    """Split the tokens cached before this step. A chunk is their slots, and where each sequence starts."""
    assert step.spans is not None
    table = step.batch.block_table
    lengths = [span.start if span else 0 for span in step.spans]
    bounds = [0, *itertools.accumulate(lengths)]
    if bounds[-1] == 0:
        return []
    starts = step.offsets.new_tensor(bounds)
    rows = torch.repeat_interleave(starts.diff(), output_size=bounds[-1])
    offsets = torch.arange(bounds[-1], device=table.device) - starts[rows]
    slots = slots_of(table[rows, offsets // PAGE], offsets)
    return [
        (part, (starts - index * _CONTEXT_CHUNK).clamp_(0, len(part)).int())
        for index, part in enumerate(slots.split(_CONTEXT_CHUNK))
    ]


class _UpProjection:
    """`kv_b_proj`, whose rows are W_UK [nope, L] and then W_UV [V, L] for each head."""

    def __init__(self, module: Any) -> None:
        layer = module.kv_b_proj
        self._weight: Tensor | tenon.Quantized
        self.to_latent: Tensor | tenon.Quantized  # [H, L, nope], for the queries
        self.to_value: Tensor | tenon.Quantized  # [H, V, L], for the results
        if isinstance(layer, QuantizedLinear):
            layer.suit_device()
            matrix = layer.codes.detach()
        else:
            matrix = fuse([layer.weight])
        keys, values = matrix.unflatten(0, (module.num_heads, -1)).split_with_sizes(
            [module.qk_nope_head_dim, module.v_head_dim], 1
        )
        if isinstance(layer, QuantizedLinear):
            self._weight = layer.quantized()
            scale = self._weight.scales[0]  # They are all the same.
            self.to_latent = tenon.Quantized(keys.mT.contiguous().view(layer.code_type), scale)
            self.to_value = tenon.Quantized(values.view(layer.code_type), scale)
        else:
            self._weight, self.to_latent, self.to_value = matrix, keys.mT, values

    def expand(self, latent: Tensor) -> Tensor:
        """Map [n, L] to [n, H * (nope + V)]."""
        if isinstance(self._weight, Tensor):
            return tenon.linear(latent, self._weight)
        codes = tenon.quantize(latent, tenon.Scheme(self._weight.codes.dtype))
        return tenon.scaled_linear(codes, self._weight, out_dtype=latent.dtype)


def _apply_by_head(x: Tensor, weight: Tensor | tenon.Quantized, out: Tensor) -> None:
    """Map x [T, H, K] to out [T, H, N], by a matrix [N, K] for each head."""
    if isinstance(weight, Tensor):
        torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    else:
        tenon.batched_linear(x.transpose(0, 1), weight, out=out.transpose(0, 1))


class MlaAttention:
    """The attention of DeepSeek-V2 and V3, with or without a low-rank query."""

    def __init__(self, module: Any, _index: int, like: Tensor) -> None:
        low_rank = module.q_lora_rank is not None
        self._down = make_linear([module.q_a_proj if low_rank else module.q_proj, module.kv_a_proj_with_mqa])
        self._q_up = make_linear([module.q_b_proj]) if low_rank else None
        self._kv_up = _UpProjection(module)
        self._output = make_linear([module.o_proj])
        self.scheme = self._down.scheme
        self._q_norm = _norm_of(module.q_a_layernorm) if low_rank else None
        self._kv_norm = _norm_of(module.kv_a_layernorm)
        self._heads, self._latent, self._value = module.num_heads, module.kv_lora_rank, module.v_head_dim
        self._nope, self._rope = module.qk_nope_head_dim, module.qk_rope_head_dim
        self._scale = module.scaling
        self._interleaved = isinstance(module, DeepseekV2Attention) or module.config.rope_interleave
        self._fp8 = fp8_type(like.device)
        self._stored_scale = None  # A checkpoint's scale for an fp8 cache is for codes up to 448.
        if scale := getattr(module, "kv_scale", None):
            scale *= 2 if self._fp8 == torch.float8_e4m3fnuz else 1
            self._stored_scale = like.new_full((1,), scale, dtype=torch.float32)
        self.cache_shapes: Sequence[tuple[int, ...]] = [(self._latent + self._rope,)]

    def __call__(self, x: Input, step: Step, cache: Sequence[Tensor]) -> Tensor:
        rotation = step.rotation._replace(style="gptj") if self._interleaved else step.rotation
        pages = cache[0].view(self._fp8) if cache[0].dtype == torch.uint8 else cache[0]
        attended, out = step.scratch_heads("attended", self._value, (self._heads,))
        continues = step.spans is None or any(span.start for span in step.spans)
        absorbs = continues and step.batch.max_query_len <= _MOST_ABSORBED
        (self._absorbed if absorbs else self._expanded)(x, rotation, pages, step, out)
        return self._output(attended, step, step.scratch("update", self._output.width))

    def _kv_scale(self, pages: Tensor) -> Tensor | None:
        return self._stored_scale if pages.dtype == self._fp8 else None

    def _project(self, x: Input, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return q [T, H, nope + R], the normed latent [T, L] and k_rope [T, R], before RoPE."""
        down = self._down(x, step, step.scratch("latent_down", self._down.width))
        rank = self._down.width - self._latent - self._rope
        q, raw, k_rope = down.split_with_sizes([rank, self._latent, self._rope], 1)
        latent = step.scratch("latent", self._latent)
        kv_weight, kv_eps = self._kv_norm
        if self._q_up is None or self._q_norm is None:
            tenon.rms_norm(raw, kv_weight, kv_eps, out=latent)
        else:
            (weight, eps), scheme = self._q_norm, self._q_up.scheme
            normed = step.scratch("q_normed", rank) if scheme is None else None
            quantized = tenon.rms_norm_quantize(
                q,
                weight,
                scheme,
                eps,
                second=tenon.SecondNorm(raw, kv_weight, latent, kv_eps),
                normed=normed,
                out=None if scheme is None else step.scratch_quantized(rank, scheme),
            )
            source = normed if quantized is None else quantized
            assert source is not None
            q = self._q_up(source, step, step.scratch("q", self._q_up.width))
        return q.unflatten(1, (self._heads, self._nope + self._rope)), latent, k_rope

    def _absorbed(self, x: Input, rotation: tenon.Rotation, pages: Tensor, step: Step, out: Tensor) -> None:
        q, latent, k_rope = self._project(x, step)
        size, heads, batch = self._latent, (self._heads,), step.batch
        _, wide = step.scratch_heads("latent_heads", size, heads)  # The query, and later the result
        _, joined = step.scratch_heads("joined", size + self._rope, heads)
        _apply_by_head(q[..., : self._nope], self._kv_up.to_latent, wide)
        # A padded row has no slot, but its output must be finite, so it needs its query too.
        tenon.mla_prepare(
            wide,
            q[..., self._nope :],
            latent,
            k_rope,
            rotation,
            pages,
            step.slots,
            kv_scale=self._kv_scale(pages),
            all_queries=True,
            q_out=joined,
        )
        tenon.mla_attention(
            joined[..., :size],
            joined[..., size:],
            pages,
            batch.block_table,
            batch.kv_lens,
            scale=self._scale,
            kv_scale=self._kv_scale(pages),
            cu_seqlens_q=batch.cu_seqlens_q,
            max_query_len=batch.max_query_len,
            out=wide,
        )
        _apply_by_head(wide, self._kv_up.to_value, out)

    def _expanded(self, x: Input, rotation: tenon.Rotation, pages: Tensor, step: Step, out: Tensor) -> None:
        """Attend the new tokens to each other, then to each chunk of earlier ones, and merge by LSE."""
        q, latent, k_rope = self._project(x, step)
        _, _, cu_seqlens_q, longest = step.batch
        assert cu_seqlens_q is not None
        q_rope, k_head = q[..., self._nope :], k_rope[:, None]
        tenon.rope(q_rope, k_head, rotation, q_out=q_rope, k_out=k_head)
        kv_scale = self._kv_scale(pages)
        tenon.write_mla_cache(latent, k_rope, pages, step.slots, kv_scale=kv_scale)

        chunks = step.shared("context", _context_chunks)
        lse, part_lse = q.new_empty((2, self._heads, len(q)), dtype=torch.float32)
        attend = functools.partial(tenon.varlen_attention, q, max_query_len=longest, scale=self._scale)
        k, v = self._keys_and_values(latent, k_rope)
        attend(k, v, cu_seqlens_q, cu_seqlens_q, causal=True, out=out, lse=lse if chunks else None)
        for slots, cu_seqlens_k in chunks:
            del k, v  # So that two chunks never coexist
            rows = pages.view(torch.uint8).flatten(0, 1)[slots].view(pages.dtype).to(q.dtype)
            rows = rows if kv_scale is None else rows.mul_(kv_scale)
            k, v = self._keys_and_values(rows[:, : self._latent], rows[:, self._latent :])
            _, part = step.scratch_heads("attended_part", self._value, (self._heads,))
            attend(k, v, cu_seqlens_q, cu_seqlens_k, out=part, lse=part_lse)
            tenon.merge_attention(out, lse, part, part_lse, out=out, lse=lse)

    def _keys_and_values(self, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        both = self._kv_up.expand(latent).unflatten(1, (self._heads, self._nope + self._value))
        k_rope = k_rope[:, None].expand(-1, self._heads, -1)
        return torch.cat([both[..., : self._nope], k_rope], -1), both[..., self._nope :]


def _norm_of(module: Any) -> tuple[Tensor, float]:
    return module.weight.detach(), module.variance_epsilon
