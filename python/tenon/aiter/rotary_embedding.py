"""The rotary embedding as a module, which SGLang's DeepSeek models take from AITER."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tenon import rope
from tenon.aiter._arguments import only
from tenon.aiter._rotation import rotation


class RotaryEmbedding(torch.nn.Module):
    """Holds the tables `cos_cache` and `sin_cache`, each [positions, 1, 1, rotary_dim / 2]."""

    cos_cache: Tensor
    sin_cache: Tensor

    def __init__(self, head_size: int, cos: Tensor, sin: Tensor, is_neox_style: bool) -> None:
        super().__init__()
        self.head_size, self.rotary_dim, self.is_neox_style = head_size, 2 * cos.shape[-1], is_neox_style
        self.register_buffer("cos_cache", cos[:, None, None], persistent=False)
        self.register_buffer("sin_cache", sin[:, None, None], persistent=False)

    def forward(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
        is_nope_first: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate the query and the key in place, and return those that were given."""
        turn = rotation(
            *(positions.flatten(), self.cos_cache, self.sin_cache),
            neox=self.is_neox_style,
            tail=is_nope_first,
            offsets=None if offsets is None else offsets.flatten(),
        )
        if positions.numel():
            q = query.view(positions.numel(), -1, self.head_size)
            k = None if key is None else key.view(positions.numel(), -1, self.head_size)
            rope(q, k, turn, q_out=q, k_out=k)
        return query if key is None else (query, key)


def get_rope(
    head_size: int,
    rotary_dim: int,
    max_position: int,
    base: float,
    is_neox_style: bool = True,
    rope_scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    partial_rotary_factor: float = 1.0,
    dual_chunk_attention_config: object = None,
) -> RotaryEmbedding:
    """Return the plain embedding or DeepSeek's YaRN, on the default device. Equal calls share one module."""
    only("get_rope", "dual_chunk_attention_config", dual_chunk_attention_config, None)
    scaling = rope_scaling or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in ("default", "deepseek_yarn"):
        raise NotImplementedError(f"get_rope: rope_type is {kind!r}, expected 'default' or 'deepseek_yarn'")
    yarn = tuple(scaling.items()) if kind == "deepseek_yarn" else ()
    width = int(rotary_dim * min(partial_rotary_factor, 1.0))
    dtype, device = dtype or torch.get_default_dtype(), torch.get_default_device()
    return _embedding(head_size, width, max_position, base, is_neox_style, yarn, dtype, device)


@functools.cache
def _embedding(
    head_size: int,
    width: int,
    rows: int,
    base: float,
    neox: bool,
    scaling: tuple[tuple[str, Any], ...],
    dtype: torch.dtype,
    device: torch.device,
) -> RotaryEmbedding:
    pairs = torch.arange(width // 2, dtype=torch.float32, device=device)
    frequencies, gain = 1 / base ** (2 * pairs / width), 1.0
    if yarn := dict(scaling):
        factor, trained = yarn["factor"], yarn["original_max_position_embeddings"]

        def pair_that_turns(times: float) -> float:
            return width / 2 * math.log(trained / (2 * math.pi * times), base)

        def magnitude(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        # Pairs that turn often in the trained length keep their frequency, and slow ones are stretched.
        first = max(math.floor(pair_that_turns(yarn.get("beta_fast", 32))), 0)
        last = min(math.ceil(pair_that_turns(yarn.get("beta_slow", 1))), width - 1)
        kept = ((last - pairs) / (last - first)).clamp(0, 1) if last > first else (pairs <= first).float()
        frequencies = torch.lerp(
            frequencies / factor, frequencies, kept * yarn.get("extrapolation_factor", 1)
        )
        gain = magnitude(yarn.get("mscale", 1)) / magnitude(yarn.get("mscale_all_dim", 0))
        gain *= yarn.get("attn_factor", 1)
        rows = math.ceil(trained * factor)
    angles = torch.outer(torch.arange(rows, dtype=torch.float32, device=device), frequencies)
    return RotaryEmbedding(head_size, (angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype), neox)
