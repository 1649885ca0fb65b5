"""What the families share: the types that Tenon takes, the way to decline a layer, and two conversions."""

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

import tenon
from tenon._limits import MAX_EXPERTS, MAX_TOP_K
from tenon.vllm import _switches

HALF_TYPES = (torch.bfloat16, torch.float16)
FP8_CACHE_TYPES = ("fp8", "fp8_e4m3")
CACHE_TYPES = ("auto", "bfloat16", "float16", *FP8_CACHE_TYPES)
_FORWARDS = ("forward", "forward_native")


class Declined(Exception):
    """Tenon leaves a layer to vLLM. The message is the reason that the start-up table gives."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def require_family(family: _switches.Family, config: VllmConfig) -> None:
    require(family not in _switches.disabled_families(), f"turned off by {_switches.DISABLE}")
    require(
        not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set, and Tenon's bits depend on the batch"
    )
    require_half(config.model_config.dtype, "the model")


def require_half(dtype: torch.dtype, what: str) -> None:
    require(dtype in HALF_TYPES, f"{what} is {dtype}, not bf16 or fp16")


def require_stock_forward(layer: nn.Module, *known: type) -> type:
    """Return the class of `known` whose maths the layer has. A subclass may have changed it."""
    for kind in known:
        if all(getattr(type(layer), name, None) is getattr(kind, name) for name in _FORWARDS):
            return kind
    raise Declined(f"Tenon has no operator for {type(layer).__name__}")


def require_expert_counts(experts: int, top_k: int) -> None:
    require(
        experts <= MAX_EXPERTS and top_k <= MAX_TOP_K,
        f"it has over {MAX_EXPERTS:,} experts, or over {MAX_TOP_K} for a token",
    )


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
