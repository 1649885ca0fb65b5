"""Learns a model's layers from the model. `model` is the way in.

`build` makes it without weights, and `trace` runs it on a few tokens while `hollow` stands in for the
matrices. `identify` finds which of Tenon's operators gives the numbers that a layer gave. `survey` lists the
layers, with `attention` and `mlp` for those blocks and a `ledger` between them. `unread` adds what the config
says and the model ignores. `from_vllm` is for models that transformers lacks.
"""
