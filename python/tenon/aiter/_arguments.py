"""What the facade's functions share in taking their arguments."""

import functools
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from tenon.ops._outputs import size

_P = ParamSpec("_P")
_R = TypeVar("_R")


def only(operator: str, argument: str, value: object, supported: object) -> None:
    """Refuse an AITER option that Tenon lacks, unless it has the one value that Tenon supports."""
    is_tensor = isinstance(value, Tensor)
    if is_tensor or value != supported:
        came = "a tensor" if is_tensor else repr(value)
        raise NotImplementedError(f"{operator}: {argument} is {came}, expected {supported!r}")


def none_of(operator: str, **options: object) -> None:
    """Refuse each of these options unless it is None."""
    for argument, value in options.items():
        only(operator, argument, value, None)


def placeholder(name: str, lacking: str) -> Callable[..., NoReturn]:
    """Stand for a function that an engine imports beside served ones, and by default does not call."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name}: Tenon has no {lacking}")

    return refuse


def as_type(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Convert an optional argument that AITER takes in more types than the native operator does."""
    return None if x is None else x.to(dtype)


def leading(x: Tensor, count: int, dim: int = 0) -> Tensor:
    """View the part of an oversized buffer that AITER would use. The native operator judges a smaller one."""
    return x.narrow(dim, 0, count) if size(x, dim) > count >= 0 else x


def formerly(**new_names: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Let a function also take the keywords of AITER's 2025 releases, given as old="new"."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            for old, new in new_names.items():
                if old in kwargs:
                    if new in kwargs:
                        raise TypeError(f"{function.__name__}: got both {old} and {new}, expected one")
                    kwargs[new] = kwargs.pop(old)
            return function(*args, **kwargs)

        return call

    return decorate


def formerly_at(
    position: int, names: tuple[str, ...], is_old: Callable[[object], bool]
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Let a function also take the order of 2025, which had `names` from `position` on.

    `is_old` tells the two orders apart by the argument at that position.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        untyped: Callable[..., _R] = function

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if len(args) <= position or not is_old(args[position]):
                return function(*args, **kwargs)
            moved = dict(zip(names, args[position:], strict=False))
            if len(args) > position + len(names) or any(name in kwargs for name in moved):
                raise TypeError(
                    f"{function.__name__}: argument {position + 1} is {names[0]}, as in 2025, "
                    f"expected only {', '.join(names)} by position from there on, and each once"
                )
            return untyped(*args[:position], **moved, **kwargs)

        return call

    return decorate
