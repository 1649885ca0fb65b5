"""What `generate` must do besides transformers' own work, before its first step and around each draft."""

from typing import Any

from torch import Tensor

from tenon.transformers._cache import sequences_in
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._padding import check_past


def prepare_cache(model: Any, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Check the prompt's mask here, where waiting for the device delays no decode step."""
    mask, sequences = inputs.get("attention_mask"), sequences_in(inputs.get(CACHE_FIELD))
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel():
        _check_last_column(mask)
        if sequences and len(mask) == sequences.batch and mask.shape[1] >= sequences.columns:
            check_past(mask, sequences.past_counts)
    elif sequences and mask is None:
        check_past(None, sequences.past_counts)
    return type(model)._prepare_cache_for_generation(model, config, inputs, *args, **kwargs)


def _check_last_column(mask: Tensor) -> None:
    """`generate` continues from the last column's logits, and padding has none."""
    real = mask.bool()
    if rows := (real.any(1) & ~real[:, -1]).nonzero()[:, 0].tolist():
        raise ValueError(
            f"generate: row {rows[0]} of attention_mask ends in padding, "
            "expected padding on the left, as from a tokenizer with padding_side='left'"
        )


def draft(drafter: Any, *args: Any, **kwargs: Any) -> Any:
    """For an early exit transformers lowers `num_hidden_layers`, and after an exception leaves it so."""
    config = drafter.assistant_model.config
    depth = config.num_hidden_layers
    try:
        return type(drafter).get_candidates(drafter, *args, **kwargs)
    finally:
        config.num_hidden_layers = depth
