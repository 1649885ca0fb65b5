"""The speed targets, by name. Each operator family lists its own in its file."""

from typing import Any

from tenon.bench.target import Target
from tenon.bench.targets import attention, gemm, mla, mla_prepare, moe, norm, rope, routing, scaled_gemm

_FAMILIES = norm, rope, gemm, scaled_gemm, attention, mla_prepare, mla, routing, moe
TARGETS: dict[str, Target[Any]] = {target.name: target for family in _FAMILIES for target in family.TARGETS}
