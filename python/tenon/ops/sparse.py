"""Sparse MLA: an indexer chooses keys for each query token, and all its heads attend to just those.

Both caches are fp8 tensors whose bytes hold scales too: view an engine's uint8 cache as `Backend.fp8`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tenon._limits import MAX_CHOSEN_KEYS
from tenon.ops import _core
from tenon.ops._outputs import like, new_result, require_between, size


class IndexKeys(NamedTuple):
    """A cache [blocks, page, 132] with its `block_table`, or codes [N, 128] with their `scales` [N].

    `sequences` [T] names each token's row of the table. Without it, the rows have equal shares of the tokens.
    """

    codes: Tensor
    block_table: Tensor | None = None
    sequences: Tensor | None = None
    scales: Tensor | None = None
    shuffled: bool = False


def write_index_cache(k: Tensor, cache: Tensor, slots: Tensor, *, shuffled: bool = False) -> None:
    """Quantise k [T, 128] into `cache` [blocks, page, 132] at `slots` (int64). One outside it is skipped."""
    _core.write_index_cache(k=k, cache=cache, slots=slots, shuffled=shuffled)


def index_logits(
    q: Tensor,
    weights: Tensor,
    keys: IndexKeys,
    ends: Tensor,
    *,
    starts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return sum_j weights[t, j] * relu(q[t, j] . key_i) as fp32 [T, keys], for starts[t] <= i < ends[t].

    q is fp8 [T, J, 128], and its scales belong in `weights`. The other columns are skipped.
    """
    if out is None:
        table = keys.block_table
        width = size(keys.codes, 0) if table is None else size(table, 1) * size(keys.codes, 1)
        out = new_result(q, (size(q, 0), width), torch.float32, gaps=True)
    _core.index_logits(
        out=out, q=q, weights=weights, keys=keys.codes, ends=ends, starts=starts, key_scales=keys.scales,
        block_table=keys.block_table, sequences=keys.sequences, shuffled=keys.shuffled,
    )  # fmt: skip
    return out


def _chosen(operator: str, rows: Tensor, k: int, out: Tensor | None) -> Tensor:
    require_between(operator, "k", k, 0, MAX_CHOSEN_KEYS)
    if out is None:
        return rows.new_empty(size=(size(rows, 0), k), dtype=torch.int32)
    if out.dim() == 2 and out.shape[1] != k:
        raise ValueError(f"{operator}: out has shape {list(out.shape)}, expected {k} columns")
    return out


def top_keys(
    logits: Tensor, ends: Tensor, k: int, *, starts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Return the places of the k largest of logits[t, starts[t] : ends[t]] within that range: int32 [T, k].

    They are in rising order, and then come -1s. A tie goes to the lower place, and NaN is the least.
    """
    out = _chosen("top_keys", logits, k, out)
    _core.top_keys(out=out, logits=logits, ends=ends, starts=starts)
    return out


def select_keys(
    q: Tensor,
    weights: Tensor,
    keys: IndexKeys,
    ends: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `top_keys` of `index_logits`. At most 512 MiB of the logits exist at a time."""
    out = _chosen("select_keys", q, k, out)
    _core.select_keys(
        out=out, q=q, weights=weights, keys=keys.codes, ends=ends, starts=starts, key_scales=keys.scales,
        block_table=keys.block_table, sequences=keys.sequences, shuffled=keys.shuffled,
    )  # fmt: skip
    return out


def write_scaled_mla_cache(kv_latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Store bf16 [T, 512] and [T, 64] in `cache` [blocks, page, 656], which is vLLM's "fp8_ds_mla"."""
    _core.write_scaled_mla_cache(kv_latent=kv_latent, k_rope=k_rope, cache=cache, slots=slots)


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
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Return `mla_attention` [T, H, L] over the keys that `indices` (int32) [T, k] names for each token.

    They are slots, or with `block_table` places in the token's sequence; -1 is no key. Only the first
    counts[t] are read. The cache has the queries' type, or is from `write_scaled_mla_cache`. `sequences` is
    as in `IndexKeys`.
    """
    out = like(q_latent, out)
    _core.sparse_mla_attention(
        out=out, lse=lse, q_latent=q_latent, q_rope=q_rope, cache=cache, indices=indices, counts=counts,
        block_table=block_table, sequences=sequences, scale=scale,
    )  # fmt: skip
    return out
