"""The one reader of checkpoints, for `tenon.transformers.load` and `tenon check`.

`files` finds and opens a checkpoint's files, and `fields` reads their JSON with the types checked. `config`
makes transformers' config of them. `methods` turns each tool's quantisation settings into the `formats` that
Tenon knows, and `tensors` hands out the stored tensors, each once. `packing` knows the tools' layouts of
weight-only formats, for the vLLM plugin too. No code from a checkpoint ever runs.
"""
