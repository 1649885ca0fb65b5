"""The benchmark behind `tenon bench`. The command and its JSON are stable; these modules are not.

`targets/` declares what is timed, with a file for each operator family. `runner` checks each contender
(`check`), times them side by side (`timing`) and gives `results`, which `table` and `plot` show.
`layers/` times whole decoder layers, which have no peer.
"""
