"""The grids, by name: many shapes of one operator, judged by their geometric mean and by the worst.

`grid` has the records that declare one and `runner` runs it. Each operator family lists its own in its file.
"""

from typing import Any

from tenon.bench.grids import attention, experts, mla, products, rows
from tenon.bench.grids.grid import Grid

_FAMILIES = attention, mla, products, experts, rows
GRIDS: dict[str, Grid[Any, Any]] = {grid.name: grid for family in _FAMILIES for grid in family.GRIDS}
