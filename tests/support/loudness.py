"""Takes a drawn fp16 call to the top of the type's range, where an intermediate in fp16 would overflow.

A recipe takes `build`, which makes the call with any settings changed, and the drawn settings. It may change
the inputs before any expectation is read, or `louden` inputs and expectations by a power of two, exactly.
"""

import math

import torch

from tenon._testing.memory import FP16, amplify

LARGEST = torch.finfo(FP16).max


def named(call, names):
    tensors = call.tensors()
    return [tensors[name] for name in names.split() if name in tensors and tensors[name].numel()]


def _about(expectations, outputs):
    return [e for e in expectations if any(e.tensor.data_ptr() == out.data_ptr() for out in outputs)]


def louden(call, inputs, outputs=""):
    """Multiply these tensors, and what is expected of those, by the most that fp16 allows, and return it."""
    inputs, outputs = named(call.settled(), inputs), named(call, outputs)
    sizes = [x.double() for x in inputs if x.dtype == FP16]
    sizes += [e.value.abs() + e.slack for e in _about(call.expectations, outputs) if e.tensor.dtype == FP16]
    top = max((size.nan_to_num().abs().max().item() for size in sizes), default=0.0)
    gain = max(min(2.0 ** math.floor(math.log2(LARGEST / max(top, 1e-9))), 2.0**20), 1.0)

    for e in _about(call.expectations, outputs):
        e.value, e.slack = e.value * gain, e.slack * gain
    for x in inputs:
        amplify(x, gain)
    return gain


def louden_either(call, scale, rows, outputs=""):
    """`louden` for the scale of some rows if they have one, and else for the rows unless they are codes."""
    if named(call, scale):
        return louden(call, scale, outputs)
    return louden(call, rows, outputs) if all(x.dtype == FP16 for x in named(call, rows)) else 1.0


def proportional(inputs, outputs):
    def recipe(build, _):
        call = build()
        louden(call, inputs, outputs)
        return call

    return recipe


def with_settings(**changes):
    return lambda build, _: build(**changes)
