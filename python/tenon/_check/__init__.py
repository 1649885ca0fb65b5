"""What `tenon check` does.

`config` reads a config.json, from which `model` takes one rank's sizes and `formats` the quantisation.
`cases` lists the operator calls of that model. `dense`, `attention`, `latent` and `experts` each make a
family's calls on a `probe`'s random inputs, and `judge` measures the results against the reference.
"""
