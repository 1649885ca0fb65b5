"""Says which of the operators' limits a layer passes. An empty answer means none."""

from tenon._check.layers import Delta, Mla
from tenon._limits import (
    MAX_CHOSEN_KEYS,
    MAX_DELTA_SIZE,
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_INDEX_HEADS,
    MAX_LATENT,
    MAX_ROPE,
    MAX_TOP_K,
)
from tenon._testing.models import Heads


def _first_excess(*limits: tuple[str, int, int]) -> str:
    excesses = (
        f"{what} is {size}, and Tenon takes up to {most}" for what, size, most in limits if size > most
    )
    return next(excesses, "")


def of_heads(heads: Heads) -> str:
    return _first_excess(("the head size", max(heads.key_size, heads.value_size), MAX_HEAD_SIZE))


def of_mla(sizes: Mla) -> str:
    return _first_excess(
        ("the latent size", sizes.rank, MAX_LATENT),
        ("RoPE's width", sizes.rope, MAX_ROPE),
        ("the head size", max(sizes.nope + sizes.rope, sizes.value), MAX_HEAD_SIZE),
    )


def of_indexer(heads: int, top_k: int) -> str:
    return _first_excess(("the number of heads", heads, MAX_INDEX_HEADS), ("top k", top_k, MAX_CHOSEN_KEYS))


def of_delta(layer: Delta) -> str:
    return _first_excess(("the head size", max(layer.key_size, layer.value_size), MAX_DELTA_SIZE))


def of_moe(experts: int, top_k: int) -> str:
    return _first_excess(("the number of experts", experts, MAX_EXPERTS), ("top k", top_k, MAX_TOP_K))
