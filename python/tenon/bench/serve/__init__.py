"""The benchmark behind `tenon bench serve`: the installed vLLM with Tenon's plugin off and on.

`models` finds what to serve and `workloads` what to ask of it. `plan` decides which engines share the device,
and `runner` has them take turns, giving `results`, which `table` and `plot` show. Each engine is a `process`
that runs `engine`; only that module and `worker` import vLLM.
"""
