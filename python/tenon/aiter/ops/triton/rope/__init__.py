"""Rotary embedding, at the path that it had in 2025."""

from tenon.aiter.ops.triton.rope.rope import rope_cached_thd_positions_offsets_2c_fwd_inplace

__all__ = ["rope_cached_thd_positions_offsets_2c_fwd_inplace"]
