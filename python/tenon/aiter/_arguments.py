"""What the facade's functions share in taking their arguments."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


def only(operator: str, argument: str, value: object, supported: object) -> None:
    """Refuse an AITER option that Tenon lacks, unless it has the one value that Tenon supports."""
    is_tensor = isinstance(value, Tensor)
    if is_tensor or value != supported:
        came = "a tensor" if is_tensor else repr(value)
        raise NotImplementedError(f"{operator}: {argument} is {came}, expected {supported!r}")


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
