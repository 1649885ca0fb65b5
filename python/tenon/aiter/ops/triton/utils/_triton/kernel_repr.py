"""Names for the specialisations of a Triton kernel."""

import re
from collections.abc import Callable, Sequence
from typing import Any


def make_kernel_repr(base_name: str, config_keys: Sequence[str]) -> Callable[[Any], str]:
    """Return a `repr` for `triton.jit`, which appends these constants and their values to the name."""

    def name(specialization: Any) -> str:
        settings = (f"{key}_{specialization.constants.get(key)}" for key in config_keys)
        return re.sub(r"\W", "_", "_".join([base_name, *settings]))

    return name
