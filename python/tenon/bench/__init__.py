"""The benchmark behind `tenon bench`. The command and its JSON are stable; these modules are not.

`targets/` declares the named targets and `grids/` the grids, with a file for each operator family; `peers`
finds the kernels that they are compared with. A runner checks each contender (`check`), times them side by
side (`timing`) and gives `results`, which `table` and `plot` show. `suite` runs either kind by name, and
`precompile` fills the peers' caches beforehand. `layers/` times whole decoder layers, which have no peer.
"""
