"""What the families share: the types that Tenon takes, the ways to decline a layer, and conversions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

import tenon
from tenon._limits import MAX_EXPERTS, MAX_TOP_K
from tenon.vllm._card import card
from tenon.vllm._releases import Declined, check_replacement
from tenon.vllm._switches import DISABLE, ENABLE, Family, families

HALF_TYPES = (torch.bfloat16, torch.float16)
FP8_CACHE_TYPES = ("fp8", "fp8_e4m3")
CACHE_TYPES = ("auto", "bfloat16", "float16", *FP8_CACHE_TYPES)
# The transformers back end's norms gather a sharded row, and then call the stock layer's forward.
_FORWARDING = ("CustomOp.forward", "TPAwareNormMixin.forward")
_BOUND_BY_ARITHMETIC = ("quant", "attention", "mla", "moe")
# The (alpha, beta) of g * sigmoid(alpha * g) * (u + beta) that Tenon has a function for.
_SIGMOID_GATES = {(1.0, 0.0): "silu", (1.702, 1.0): "swiglu"}


@dataclasses.dataclass(frozen=True)
class Site:
    """A model whose layers are on offer. Its own kernels read the weights of the `bypassed` ones."""

    config: VllmConfig
    model: nn.Module
    bypassed: set[nn.Module]

    @functools.cached_property
    def quantised_layers(self) -> list[nn.Module]:
        return [layer for layer in self.model.modules() if kernel_of(layer) is not None]


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def require_family(family: Family, config: VllmConfig) -> None:
    require(family not in families(DISABLE), f"turned off by {DISABLE}")
    require(
        not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set, and Tenon's bits depend on the batch"
    )
    require_half(config.model_config.dtype, "the model")
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    require(
        extra.get("decode_backend") != "latency_specialized",
        "the model's specialised decode reads weights and caches as vLLM's kernels leave them",
    )
    if family in _BOUND_BY_ARITHMETIC and card().backend == "cuda" and card().is_portable:
        require(family in families(ENABLE), f"Tenon's prefill is tuned only for Hopper; {ENABLE} takes it")
    if family in ("delta", "residual"):
        require_timed_or_enabled(family)
    if family == "sparse":  # Its indexer is the slower on long prompts.
        require_cpu_or_enabled(family)


def require_timed_or_enabled(family: Family) -> None:
    require(
        not card().is_portable or family in families(ENABLE),
        f"on a GPU it has been timed only on Hopper; {ENABLE} takes it",
    )


def require_cpu_or_enabled(family: Family) -> None:
    require(
        card().backend.startswith("cpu") or family in families(ENABLE),
        f"it is not known to beat vLLM's own on a GPU; {ENABLE} takes it",
    )


def method_of(layer: nn.Module) -> Any:
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def kernel_of(layer: nn.Module) -> Any:
    """Return the kernel that a quantised linear layer has chosen, or None."""
    method = method_of(layer)
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", None)


def replace_forward(layer: Any, forward: Callable[..., Any]) -> None:
    check_replacement(forward, layer.forward_native)
    layer._forward_method = forward


def require_half(dtype: torch.dtype, what: str) -> None:
    require(dtype in HALF_TYPES, f"{what} is {dtype}, not bf16 or fp16")


def require_stock_forward(layer: nn.Module, *known: Any) -> Any:
    """Return the class of `known` whose maths the layer has. A subclass may have changed it."""
    for kind in known:
        same_maths = getattr(type(layer), "forward_native", None) is kind.forward_native
        if same_maths and type(layer).forward.__qualname__ in _FORWARDING:
            return kind
    raise Declined(f"Tenon has no operator for {type(layer).__name__}")


def require_expert_counts(experts: int, top_k: int) -> None:
    require(
        experts <= MAX_EXPERTS and top_k <= MAX_TOP_K,
        f"it has over {MAX_EXPERTS:,} experts, or over {MAX_TOP_K} for a token",
    )


def sigmoid_gate(alpha: float, beta: float) -> str:
    require((alpha, beta) in _SIGMOID_GATES, f"Tenon has no SwiGLU with alpha {alpha} and beta {beta}")
    return _SIGMOID_GATES[alpha, beta]


def rotation(
    positions: Tensor,
    cos_sin: Tensor,
    is_neox: bool,
    offsets: Tensor | None = None,
    axes: Tensor | None = None,
) -> tenon.Rotation:
    """Describe a rotation by vLLM's table, whose rows are [cos | sin]."""
    cos, sin = cos_sin.chunk(2, -1)
    offsets = None if offsets is None else offsets.flatten().long()
    positions = (positions.flatten() if axes is None else positions).long()
    return tenon.Rotation(positions, cos, sin, "neox" if is_neox else "gptj", offsets=offsets, axes=axes)


def as_rows(x: Tensor) -> Tensor:
    """Return x with strides that the row-wise operators take. Vision models pass permuted views."""
    return x if x.stride(-1) == 1 and x.dim() <= 3 else x.contiguous()


def to_device_fp8(
    codes: Tensor, scales: Tensor, input_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Convert a checkpoint's e4m3fn to the device's flavour. An e4m3fnuz code is worth half as much."""
    flavour = current_platform.fp8_dtype()
    if input_scale is not None and flavour != codes.dtype:
        input_scale = input_scale * 2
    return *tenon.convert_fp8(tenon.Quantized(codes, scales), flavour), input_scale
