"""Ways to spoil a valid call whose tensors are on the device.

Each returns the spoiled call, a description, and a pattern for the complaint; or None if it does not apply.
"""

import inspect
import math

import torch

from tenon._testing.memory import poisoned
from tests.support.samples import cases_of


def _tensors(call):
    tensors = call.tensors()
    if "scheme.static_scale" in tensors:  # It stands in for the scales of `out`, which are not looked at.
        del tensors["out.scales"]
    return tensors


def _outputs(call):
    """Those that are not empty."""
    return {k: t for k, t in _tensors(call).items() if k in cases_of(call).outputs.split() and t.numel()}


def _output_axes(call):
    return [(name, t, axis) for name, t in _outputs(call).items() for axis in range(t.dim())]


def _one_of(draw, tensors):
    return draw.pick(*tensors.items())


def _blank(tensor, shape=None, dtype=None):
    with tensor.device:
        return poisoned((*(tensor.shape if shape is None else shape), 1), dtype or tensor.dtype)[..., 0]


def wrong_rank(draw, call):
    name, tensor = _one_of(draw, _tensors(call))
    ranks = [7, 9]
    if tensor.numel() > 1 and name not in cases_of(call).any_rank.split():  # One element may have any shape.
        ranks += [tensor.dim() + 1, tensor.dim() + 2, *range(1, tensor.dim())]
    rank = draw.pick(*ranks)
    shape = (1,) * (rank - tensor.dim()) + tensor.shape
    shape = (math.prod(shape[: len(shape) - rank + 1]), *shape[len(shape) - rank + 1 :])
    return call.with_field(name, _blank(tensor, shape)), f"{name} gets the shape {shape}", "has (rank|shape)"


def wrong_size(draw, call):
    axes = [(k, t, axis) for k, t, axis in _output_axes(call) if (k, axis) not in cases_of(call).free_sizes]
    if not axes:
        return None
    name, tensor, axis = draw.pick(*axes)
    shape = list(tensor.shape)
    shape[axis] += draw.pick(1, 3)
    return call.with_field(name, _blank(tensor, shape)), f"{name} gets the shape {shape}", "has shape"


def wrong_type(draw, call):
    name, tensor = _one_of(draw, _tensors(call))
    other_kind = torch.int64 if tensor.is_floating_point() else torch.float32
    dtype = draw.pick(other_kind, other_kind, torch.float64, torch.int16, torch.bool, torch.float8_e5m2)
    if dtype == torch.bool and name in cases_of(call).masks.split():
        return None
    return call.with_field(name, _blank(tensor, dtype=dtype)), f"{name} becomes {dtype}", "has .*type"


def wrong_device(draw, call):
    name, tensor = _one_of(draw, _tensors(call))
    device = "meta" if tensor.device.type == "cpu" else draw.pick("meta", "cpu")
    moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return call.with_field(name, moved), f"{name} moves to {device}", "is on"


def _offset(tensor, index):
    return sum(i * stride for i, stride in zip(index, tensor.stride(), strict=True))


def overlapping_output(draw, call):
    """An output and another tensor keep their strides, and a drawn element of each is at one address."""
    if not _outputs(call):
        return None
    name, out = _one_of(draw, _outputs(call))
    others = {k: t for k, t in _tensors(call).items() if k != name and t.numel()}
    if not others:
        return None
    views = dict([(name, out), _one_of(draw, others)])
    places = {k: [draw.pick(0, n - 1, draw.below(n)) for n in t.shape] for k, t in views.items()}
    if len({(t.dtype, t.shape, _offset(t, places[k])) for k, t in views.items()}) == 1:
        return None  # They may be the very same view, which some operators allow.
    half = 8 * max(_offset(t, [n - 1 for n in t.shape]) * t.itemsize // 8 + 1 for t in views.values())
    memory = _blank(out, (2 * half,), torch.uint8)
    for key, tensor in views.items():
        rest = memory[half - _offset(tensor, places[key]) * tensor.itemsize :].view(tensor.dtype)
        call = call.with_field(key, rest.as_strided(tensor.shape, tensor.stride()))
    return call, f"these elements share an address: {places}", "overlaps|.*misaligned"


def output_over_itself(draw, call):
    axes = [(k, t, axis) for k, t, axis in _output_axes(call) if t.shape[axis] > 1]
    if not axes:
        return None
    name, tensor, axis = draw.pick(*axes)
    folded = tensor.narrow(axis, 0, 1).expand(tensor.shape)
    return call.with_field(name, folded), f"axis {axis} of {name} gets stride 0", "has strides|overlaps"


def vast_sizes(draw, call):
    """Wherever one or two sizes of an output recur, they become vast, with a stride of 0."""
    if not _outputs(call):
        return None
    _, out = _one_of(draw, _outputs(call))
    sizes = draw.many(draw.pick(1, 2), lambda: draw.pick(*out.shape))
    vast = {size: 2 ** draw.pick(24, 29, 30, 31, 32, 40) + draw.pick(-1, 0, 0, size) for size in sizes}
    for name, tensor in _tensors(call).items():
        shape = [vast.get(size, size) for size in tensor.shape]
        if math.prod(max(size, 1) for size in shape) >= 2**59:
            return None  # PyTorch cannot describe it.
        strides = [0 if n in vast else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        call = call.with_field(name, tensor.as_strided(shape, strides))
    return call, f"sizes become {vast}", "has|is|gives"


def vast_option(draw, call):
    """The outputs are left out, so that an option which sizes them is seen before they are allocated."""
    parameters = inspect.signature(call.operator).parameters
    names = [name for name, parameter in parameters.items() if parameter.annotation in (int, int | None)]
    if not names:
        return None
    name = draw.pick(*names)
    value = draw.pick(-1, 1) * (2 ** draw.pick(31, 32, 40, 62) + draw.pick(1, 16, 32))
    if name in cases_of(call).size_options.split() and draw.chance():
        value = 2 ** draw.integer(17, 31) - 1
    outputs = {output.partition(".")[0] for output in cases_of(call).outputs.split()}
    outputs = {output for output in outputs if output in parameters and parameters[output].default is None}
    return call.but(**dict.fromkeys(outputs) | {name: value}), f"{name} becomes {value}", f"is {value}"


SPOILERS = (
    *(wrong_rank, wrong_size, wrong_type, wrong_device),
    *(overlapping_output, output_over_itself, vast_sizes, vast_option),
)
