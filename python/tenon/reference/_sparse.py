"""The indexer and sparse MLA. Logits that are left untouched in a caller's output come back as NaN."""

import math

import torch
from torch import Tensor

from tenon.ops.sparse import IndexKeys
from tenon.reference._numbers import bits, narrow

_LEAST = 1e-4


def _largest_code(dtype: torch.dtype) -> float:
    return 448.0 if dtype == torch.float8_e4m3fn else 224.0


def _as_bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def _quantize(x: Tensor, dtype: torch.dtype, least_scale: float) -> tuple[Tensor, Tensor]:
    """Return the bytes of the codes, and of a power of two as the scale of each 128."""
    groups = x.double().unflatten(1, (-1, 128))
    amax, largest = groups.abs().amax(-1).clamp(min=least_scale * _largest_code(dtype)), _largest_code(dtype)
    scales = (amax / largest).log2().round().exp2()  # A GPU's quotient is inexact, so compare products.
    scales = scales.where(scales * largest >= amax, 2 * scales)
    return _as_bytes(narrow(groups / scales[..., None], dtype).flatten(1)), _as_bytes(scales.float())


def _stored(cache: Tensor, slots: Tensor) -> Tensor:
    return torch.where((slots >= 0) & (slots < cache.shape[0] * cache.shape[1]))[0]


def _index_places(cache: Tensor, slots: Tensor, shuffled: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Index the cache's bytes at each slot's 128 codes and then its scale."""
    page, d = cache.shape[1], torch.arange(128, device=slots.device)
    t = slots[:, None] % page
    codes = t // 16 * 2048 + d // 16 * 256 + t % 16 * 16 + d % 16 if shuffled else t * 128 + d
    places = torch.cat([codes, page * 128 + 4 * t + d[:4]], 1)
    return slots[:, None] // page, places // 132, places % 132


def write_index_cache(k: Tensor, cache: Tensor, slots: Tensor, *, shuffled: bool = False) -> None:
    """Store the codes and scale of token t at slots[t]. A slot outside the cache is skipped."""
    live = _stored(cache, slots)
    parts = _quantize(k[live], cache.dtype, _LEAST / _largest_code(cache.dtype))
    bits(cache)[_index_places(cache, slots[live], shuffled)] = torch.cat(parts, 1)


def read_index_cache(cache: Tensor, slots: Tensor, shuffled: bool = False) -> Tensor:
    """Return the keys at those slots."""
    codes, scales = bits(cache)[_index_places(cache, slots, shuffled)].split(128, 1)
    return torch.mul(codes.view(cache.dtype).double(), scales.contiguous().view(torch.float32))


def write_scaled_mla_cache(kv_latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Store the codes, scales and rope part of token t at slots[t]. A slot outside the cache is skipped."""
    live, page = _stored(cache, slots), cache.shape[1]
    rows = torch.cat([*_quantize(kv_latent[live], cache.dtype, _LEAST), _as_bytes(k_rope[live])], 1)
    bits(cache)[slots[live] // page, slots[live] % page] = rows


def read_latent_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """Return the rows [latent | rope] at those slots. A scaled cache's are rounded to bf16."""
    rows = bits(cache)[slots // cache.shape[1], slots % cache.shape[1]]
    if cache.itemsize > 1:
        return rows.view(cache.dtype).double()
    codes, scales, rope = rows.split([512, 16, 128], 1)
    latent = codes.view(cache.dtype).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([latent.bfloat16(), rope.view(torch.bfloat16)], 1).double()


def _slots(
    places: Tensor, token: int, tokens: int, table: Tensor, sequences: Tensor | None, page: int
) -> Tensor:
    row = table[token * len(table) // tokens if sequences is None else int(sequences[token])]
    return row[places // page].long() * page + places % page


def _ranges(starts: Tensor | None, ends: Tensor) -> list[tuple[int, int]]:
    return list(zip([0] * len(ends) if starts is None else starts.tolist(), ends.tolist(), strict=True))


def index_logits(
    q: Tensor, weights: Tensor, keys: IndexKeys, ends: Tensor, *, starts: Tensor | None = None
) -> Tensor:
    """Return sum_j weights[t, j] * relu(q[t, j] . key_i), with a column for each key that could be named."""
    table, page = keys.block_table, keys.codes.shape[1]
    width = len(keys.codes) if table is None else table.shape[1] * page
    out = weights.new_full((len(q), width), math.nan, dtype=torch.float64)
    for token, (begin, end) in enumerate(_ranges(starts, ends)):
        if table is None:
            assert keys.scales is not None
            rows = keys.codes[begin:end].double() * keys.scales[begin:end, None]
        else:
            slots = _slots(
                torch.arange(begin, end, device=q.device), token, len(q), table, keys.sequences, page
            )
            rows = read_index_cache(keys.codes, slots, keys.shuffled)
        out[token, begin:end] = (rows @ q[token].double().T).relu() @ weights[token].double()
    return out


def top_keys(logits: Tensor, ends: Tensor, k: int, *, starts: Tensor | None = None) -> Tensor:
    """Return int32 [T, k]: the places of the largest logits in each range, rising, and then -1s."""
    out = ends.new_full((len(logits), k), -1)
    for token, (begin, end) in enumerate(_ranges(starts, ends)):
        chosen = (-logits[token, begin:end]).argsort(stable=True)[:k]  # NaN sorts last.
        out[token, : len(chosen)] = chosen.sort().values
    return out


def select_keys(
    q: Tensor, weights: Tensor, keys: IndexKeys, ends: Tensor, k: int, *, starts: Tensor | None = None
) -> Tensor:
    """Return `top_keys` of `index_logits`."""
    return top_keys(index_logits(q, weights, keys, ends, starts=starts), ends, k, starts=starts)


def sparse_mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    block_table: Tensor | None = None,
    sequences: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Return attention [T, H, L] over each token's own keys, and fill `lse` [H, T] (of any float type)."""
    q, page = torch.cat([q_latent, q_rope], -1).double(), cache.shape[1]
    limit = page * (len(cache) if block_table is None else block_table.shape[1])
    out = q.new_empty(q_latent.shape)
    for token, own in enumerate(indices.long()):
        chosen = own if counts is None else own[: int(counts[token])]
        chosen = chosen[(chosen >= 0) & (chosen < limit)]
        if block_table is not None:
            chosen = _slots(chosen, token, len(q), block_table, sequences, page)
        rows = read_latent_cache(cache, chosen)
        z = scale * q[token] @ rows.T
        out[token] = z.softmax(-1) @ rows[:, : out.shape[2]]
        if lse is not None:
            lse[:, token] = z.logsumexp(-1)
    return out
