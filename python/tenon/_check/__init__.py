"""What `tenon check` does.

`learn` lists a model's `layers`, each with its operations or the reason that it has none, and `coverage` sums
them up. `cases` turns operations into settings of the builders in `tenon._testing`, and `outcome` runs a case
and has it judged.
"""
