"""What each operator computes, in plain float64 PyTorch, on any device.

The functions have the names and input arguments of the native operators. They validate nothing and return
float64 results that are not yet rounded to an output type; the quantisers return codes and scales, which
`dequantize` multiplies out. Tests and checks compare against them; no operator ever falls back to them.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

import tenon

# Each family's module gives the functions that are named like an operator, and these.
_PUBLIC = {*tenon.__all__, "dequantize", "read_cache", "unpack_weight"}
_functions = {
    name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if name in _PUBLIC and value.__module__ == module.name
}
globals().update(_functions)

if TYPE_CHECKING:  # Typed code can import a family that is not here from its own module.
    from tenon.reference._activation import *  # noqa: F403
    from tenon.reference._attention import *  # noqa: F403
    from tenon.reference._cache import *  # noqa: F403
    from tenon.reference._delta import *  # noqa: F403
    from tenon.reference._gate import *  # noqa: F403
    from tenon.reference._gemm import *  # noqa: F403
    from tenon.reference._mla import *  # noqa: F403
    from tenon.reference._moe import *  # noqa: F403
    from tenon.reference._norm import *  # noqa: F403
    from tenon.reference._packed import *  # noqa: F403
    from tenon.reference._quant import *  # noqa: F403
    from tenon.reference._rope import *  # noqa: F403
    from tenon.reference._routing import *  # noqa: F403
    from tenon.reference._sparse import *  # noqa: F403
else:
    __all__ = list(_functions)
