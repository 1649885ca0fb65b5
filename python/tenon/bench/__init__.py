"""The benchmark behind `tenon bench`. The command and its JSON are stable; these modules are not.

`targets/` declares the named targets and the grids, with a file for each operator family; `peers` finds the
kernels that they are compared with. `runner` checks each contender, times them side by side (`timing`) and
gives `results`, which `table` and `plot` show; `sweep` does the same for Tenon's own configurations. `suite`
runs them by name, and `precompile` fills the peers' caches beforehand. `layers/` times whole decoder layers.
"""
