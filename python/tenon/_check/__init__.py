"""What `tenon check` does.

`learn` lists a model's `layers`, each with its operations or the reason that it has none, and `coverage` sums
them up. `cases` turns operations into calls. `dense`, `attention`, `latent` and `experts` each make a
family's calls on a `probe`'s random inputs, and `judge` measures the results against the reference.
"""
