"""All that differs between vLLM's releases, and what happens when one differs in a way that is not here."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import vllm

SUPPORTED = ("0.32.0", "0.35.0", "0.36.0")

# Each name that has moved, with its places from the newest release to the oldest.
MOVED = {
    "LinearKernel": (
        "vllm.model_executor.kernels.linear.base:LinearKernel",
        "vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel:ScaledMMLinearKernel",
    ),
    "Fp8LinearLayerConfig": (
        "vllm.model_executor.kernels.linear.fp8.base:Fp8LinearLayerConfig",
        "vllm.model_executor.kernels.linear:FP8ScaledMMLinearLayerConfig",
    ),
    "Int8LinearLayerConfig": (
        "vllm.model_executor.kernels.linear.int8.base:Int8LinearLayerConfig",
        "vllm.model_executor.kernels.linear:Int8ScaledMMLinearLayerConfig",
    ),
    "get_moe_padding_mask": (
        "vllm.model_executor.layers.fused_moe.router.base_router:get_moe_padding_mask",
        "vllm.model_executor.layers.fused_moe.router.fused_topk_router:_get_padding_mask",
    ),
}


class Declined(Exception):
    """Tenon leaves a layer to vLLM. The message is the reason that the start-up table gives."""


def is_supported() -> bool:
    return str(vllm.__version__).partition("+")[0] in SUPPORTED


def find(name: str) -> Any:
    """Return what `MOVED` calls `name`, from wherever the installed release has it."""
    for place in MOVED[name]:
        try:
            return pkgutil.resolve_name(place)
        except (ImportError, AttributeError):
            continue
    raise ImportError(f"cannot find {name}")


@contextmanager
def declining_drift() -> Iterator[None]:
    """The plugin leans on vLLM's internals. Where one has changed, decline what needed it."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise Declined(f"it does not fit vLLM {vllm.__version__}: {error}") from error


def check_overrides(*classes: type) -> None:
    """Raise TypeError now for a class that would raise it at a server's first step."""
    for kind in classes:
        if missing := sorted(getattr(kind, "__abstractmethods__", ())):
            raise TypeError(f"{kind.__name__} lacks {missing[0]}")
        ours = [base for base in kind.__mro__ if base.__module__.startswith("tenon.")]
        theirs = [base for base in kind.__mro__ if base.__module__.startswith("vllm.")]
        for name in {name for base in ours for name in vars(base)}:
            stock = next((getattr(base, name) for base in theirs if name in vars(base)), None)
            if inspect.isroutine(stock):
                check_replacement(getattr(kind, name), stock)


def check_replacement(ours: Callable[..., Any], stock: Callable[..., Any]) -> None:
    """Raise TypeError unless `ours` takes each argument of `stock`, by its name or a required one's place."""
    taken = inspect.signature(ours).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        return
    for place, passed in enumerate(inspect.signature(stock).parameters.values()):
        by_place = passed.default is passed.empty and passed.kind is not passed.KEYWORD_ONLY
        variadic = passed.kind in (passed.VAR_POSITIONAL, passed.VAR_KEYWORD)
        if not (passed.name in taken or variadic or (by_place and place < len(taken))):
            raise TypeError(f"{stock.__name__} has a new argument, {passed.name}")
