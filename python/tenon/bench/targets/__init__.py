"""The speed targets, by name. Each operator family lists its own in its file."""

from typing import Any

from tenon.bench.target import Target
from tenon.bench.targets import attention, gemm, norm, rope, scaled_gemm

TARGETS: dict[str, Target[Any]] = {
    target.name: target for family in (norm, rope, gemm, scaled_gemm, attention) for target in family.TARGETS
}
