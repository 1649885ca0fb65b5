"""Linear attention inside transformers' own layers, which call it through the `kernels` package's hooks."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import tenon

# The class of the layer, by the type of the text model
LAYERS = {
    "qwen3_5_text": "Qwen3_5GatedDeltaNet",
    "qwen3_5_moe_text": "Qwen3_5MoeGatedDeltaNet",
    "qwen3_next": "Qwen3NextGatedDeltaNet",
    "kimi_linear": "KimiLinearDeltaAttention",
}
MODEL_TYPES = *LAYERS, "qwen3_5", "qwen3_5_moe"


def layers_of(model: Any) -> dict[str, Any]:
    """Return the layers of linear attention by name."""
    config: Any = getattr(model, "config", None)
    if not isinstance(model, nn.Module) or getattr(config, "model_type", None) not in MODEL_TYPES:
        return {}
    kind = LAYERS[config.get_text_config().model_type]
    return {name: x for name, x in model.named_modules() if kind in (c.__name__ for c in type(x).__mro__)}


def norm_of(layer: Any) -> Any:
    return layer.o_norm if hasattr(layer, "o_norm") else layer.norm


def gated_norm(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    weight, eps = norm.weight.detach(), norm.variance_epsilon
    return tenon.gated_rms_norm(hidden_states, gate, weight, eps, function=norm.activation)


def hook(name: str, layer: nn.Module) -> None:
    """Give the layer Tenon's delta rule, and its other hooks their defaults."""
    try:
        from kernels import (  # type: ignore[import-untyped]
            Mode,
            get_kernelized_layers,
            kernelize,
            use_kernel_mapping,
        )
    except ImportError as error:
        raise ValueError(
            f"accelerate: {name} has no hooks in this transformers, expected 5.27 or later"
        ) from error

    # Tenon finds its back end at each call, so the entry for one device serves them all.
    mapping: Any = {function: {"cpu": _Repository(kind)} for function, kind in _FUNCTIONS.items()}
    with use_kernel_mapping(mapping, inherit_mapping=False), _no_word_of_other_hooks():
        kernelize(layer, mode=Mode.INFERENCE, device="cpu")
    if len(get_kernelized_layers(layer).funcs) != 2:
        raise ValueError(
            f"accelerate: {name} did not take Tenon's functions, "
            "expected transformers 5.27 or later, and no DISABLE_KERNEL_MAPPING"
        )


@contextmanager
def _no_word_of_other_hooks() -> Iterator[None]:
    logger = logging.getLogger("kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _attend(
    inputs: tuple[Tensor, ...], before: Tensor | None, keep: bool, l2_norm: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`inputs` are q, k, v, g and beta, each [B, T, ...]. States are [B, Hv, K, V]."""
    if options.get("cu_seqlens") is not None:
        raise ValueError("linear attention: several sequences are packed in a row, expected one in each")
    batch, tokens, heads, size = inputs[2].shape
    q, k, v, g, beta = (x.flatten(0, 1).contiguous() for x in inputs)
    state = v.new_zeros((batch, heads, size, k.shape[2]), dtype=torch.float32)
    if before is not None:  # It is not updated in place, as the caller may keep it to roll back to.
        state.copy_(before.mT)
    out = tenon.gated_delta_rule(q, k, v, g, beta, state, l2_norm=l2_norm, sigmoid_beta=False)
    # The cache keeps the strides that it is first given, so no later step has to transpose.
    return out.unflatten(0, (batch, tokens)), state.mT if keep else None


# `kernels` requires each to have the very parameters of the function that it replaces.
class _Recurrent(nn.Module):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = query, key, value, g, beta
        return _attend(inputs, initial_state, output_final_state, use_qk_l2norm_in_kernel, kwargs)


class _Chunked(nn.Module):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = query, key, value, g, beta
        return _attend(inputs, initial_state, output_final_state, use_qk_l2norm_in_kernel, kwargs)


_FUNCTIONS: dict[str, type[nn.Module]] = {
    "chunk_gated_delta_rule": _Chunked,
    "chunk_kda": _Chunked,
    "fused_recurrent_gated_delta_rule": _Recurrent,
    "fused_recurrent_kda": _Recurrent,
}


@dataclasses.dataclass(frozen=True)
class _Repository:
    """Stands where `kernels` would load a layer from the Hub."""

    layer: type[nn.Module]

    def load(self) -> type[nn.Module]:
        return self.layer
