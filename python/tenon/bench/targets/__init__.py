"""The named targets and the grids, by name. Each operator family lists its own in its file."""

from tenon.bench.target import Grid, Target
from tenon.bench.targets import (
    attention,
    delta,
    eager,
    gemm,
    mla,
    mla_prepare,
    moe,
    norm,
    rope,
    routing,
    sparse,
)

_FAMILIES = norm, rope, gemm, attention, mla_prepare, mla, routing, moe, eager
TARGETS: dict[str, Target] = {target.name: target for family in _FAMILIES for target in family.TARGETS}
GRIDS: dict[str, Grid] = {
    grid.name: grid for family in (attention, mla, gemm, moe, routing, delta, sparse) for grid in family.GRIDS
}
