"""Makes the facade answer to AITER's own name."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

import torch

from tenon.aiter.ops.attention import paged_attention_ragged, paged_attention_v1

_OPERANDS = (
    "Tensor(a!) out, Tensor workspace_buffer, Tensor query, Tensor key_cache, Tensor value_cache, float scale"
)
_OPTIONS = (
    "Tensor? alibi_slopes, str kv_cache_dtype, str kv_cache_layout, float logits_soft_cap, Tensor? k_scale, "
    "Tensor? v_scale, Tensor? fp8_out_scale=None, int partition_size=256, int mtp=1"
)
_ARGUMENTS: dict[Callable[..., torch.Tensor], str] = {
    paged_attention_v1: f"{_OPERANDS}, Tensor block_tables, Tensor? cu_query_lens, Tensor context_lens, "
    f"SymInt max_context_len, {_OPTIONS}, int sliding_window=0",
    paged_attention_ragged: f"{_OPERANDS}, Tensor kv_indptr, Tensor kv_page_indices, "
    f"Tensor? kv_last_page_lens, int block_size, int max_num_partitions, {_OPTIONS}",
}


def install() -> None:
    """Make `import aiter` and its submodules give this package, and register `torch.ops.aiter`.

    It lasts for this process, and may be called again. It fails if another `aiter` is already imported.
    """
    facade = sys.modules["tenon.aiter"]
    present = sys.modules.get("aiter")
    if present is facade:
        return
    if present is not None:
        raise RuntimeError(f"install: aiter is already {present!r}, expected install() before `import aiter`")

    names = [module.name for module in pkgutil.walk_packages(facade.__path__, "tenon.aiter.")]
    modules = {name.removeprefix("tenon."): importlib.import_module(name) for name in names}
    for function, arguments in _ARGUMENTS.items():
        torch.library.define(f"aiter::{function.__name__}", f"({arguments}) -> Tensor(a!)")
        # A composite operator is traced through, so the compiler sees the native operator inside.
        torch.library.impl(f"aiter::{function.__name__}", "CompositeImplicitAutograd", function)
    sys.modules.update(modules, aiter=facade)
