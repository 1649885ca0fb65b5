"""A name that SGLang imports for every MLA model, and never calls."""

from tenon.aiter._arguments import placeholder

fused_qk_rope_cat = placeholder("fused_qk_rope_cat", "RoPE that joins MLA's keys without caching them")
