"""Ways to spoil a valid call whose tensors are on the device.

Each returns the spoiled call, a description, and a pattern for the complaint; or None if it does not apply.
"""

import inspect
import math

import torch

from tenon._testing.memory import poisoned

_OUTPUTS = ("out", "residual_out", "normed", "second.out", "q_out", "k_out", "zeros", "lse")
_MORE_OUTPUTS = {
    "route": ("weights", "ids", "source_rows"),
    "write_cache": ("cache.k", "cache.v"),
    "rope_and_cache": ("cache.k", "cache.v"),
    "write_mla_cache": ("cache",),
    "mla_prepare": ("cache",),
}
_SIZE_OPTIONS = ("top_k", "shared", "experts", "block", "groups", "kept_groups")


def _tensors(call):
    tensors = call.tensors()
    if "scheme.static_scale" in tensors:  # It stands in for the scales of `out`, which are not looked at.
        del tensors["out.scales"]
    return tensors


def _outputs(call):
    """Those that are not empty."""
    names = _OUTPUTS + _MORE_OUTPUTS.get(call.operator.__name__, ())
    return {k: t for k, t in _tensors(call).items() if (k in names or k.startswith("out.")) and t.numel()}


def _one_of(dice, tensors):
    return dice.choice(list(tensors.items()))


def _blank(tensor, shape=None, dtype=None):
    with tensor.device:
        return poisoned((*(tensor.shape if shape is None else shape), 1), dtype or tensor.dtype)[..., 0]


def wrong_rank(dice, call):
    name, tensor = _one_of(dice, _tensors(call))
    ranks = [7, 9]
    if tensor.numel() > 1 and name != "alibi_slopes":  # One element may have any shape, and slopes have two.
        ranks += [tensor.dim() + 1, tensor.dim() + 2, *range(1, tensor.dim())]
    rank = dice.choice(ranks)
    shape = (1,) * (rank - tensor.dim()) + tensor.shape
    shape = (math.prod(shape[: len(shape) - rank + 1]), *shape[len(shape) - rank + 1 :])
    return call.with_field(name, _blank(tensor, shape)), f"{name} gets the shape {shape}", "has (rank|shape)"


def wrong_size(dice, call):
    """The lists of sort_experts may be longer than they need be, and an MLA cache has any number of slots."""
    outputs = {
        k: t
        for k, t in _outputs(call).items()
        if call.operator.__name__ != "sort_experts" or k == "out.totals"
    }
    if not outputs:
        return None
    name, tensor = _one_of(dice, outputs)
    shape = list(tensor.shape)
    shape[-1 if name == "cache" else dice.randrange(len(shape))] += dice.pick(1, 3)
    return call.with_field(name, _blank(tensor, shape)), f"{name} gets the shape {shape}", "has shape"


def wrong_type(dice, call):
    name, tensor = _one_of(dice, _tensors(call))
    other_kind = torch.int64 if tensor.is_floating_point() else torch.float32
    dtype = dice.pick(other_kind, other_kind, torch.float64, torch.int16, torch.bool, torch.float8_e5m2)
    if (name, dtype) == ("padding", torch.bool):  # That is valid.
        return None
    return call.with_field(name, _blank(tensor, dtype=dtype)), f"{name} becomes {dtype}", "has .*type"


def wrong_device(dice, call):
    name, tensor = _one_of(dice, _tensors(call))
    device = "meta" if tensor.device.type == "cpu" else dice.pick("meta", "cpu")
    moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return call.with_field(name, moved), f"{name} moves to {device}", "is on"


def _offset(tensor, index):
    return sum(i * stride for i, stride in zip(index, tensor.stride(), strict=True))


def overlapping_output(dice, call):
    """An output and another tensor keep their strides, and a drawn element of each is at one address."""
    if not _outputs(call):
        return None
    name, out = _one_of(dice, _outputs(call))
    others = {k: t for k, t in _tensors(call).items() if k != name and t.numel()}
    if not others:
        return None
    views = dict([(name, out), _one_of(dice, others)])
    places = {k: [dice.pick(0, n - 1, dice.randrange(n)) for n in t.shape] for k, t in views.items()}
    if len({(t.dtype, t.shape, _offset(t, places[k])) for k, t in views.items()}) == 1:
        return None  # They may be the very same view, which some operators allow.
    half = 8 * max(_offset(t, [n - 1 for n in t.shape]) * t.itemsize // 8 + 1 for t in views.values())
    memory = _blank(out, (2 * half,), torch.uint8)
    for key, tensor in views.items():
        rest = memory[half - _offset(tensor, places[key]) * tensor.itemsize :].view(tensor.dtype)
        call = call.with_field(key, rest.as_strided(tensor.shape, tensor.stride()))
    return call, f"these elements share an address: {places}", "overlaps"


def output_over_itself(dice, call):
    axes = [(k, t, axis) for k, t in _outputs(call).items() for axis in range(t.dim()) if t.shape[axis] > 1]
    if not axes:
        return None
    name, tensor, axis = dice.choice(axes)
    folded = tensor.narrow(axis, 0, 1).expand(tensor.shape)
    return call.with_field(name, folded), f"axis {axis} of {name} gets stride 0", "has strides|overlaps"


def vast_sizes(dice, call):
    """Wherever one or two sizes of an output recur, they become vast, with a stride of 0."""
    if not _outputs(call):
        return None
    _, out = _one_of(dice, _outputs(call))
    sizes = dice.choices(out.shape, k=dice.pick(1, 2))
    vast = {size: 2 ** dice.pick(24, 29, 30, 31, 32, 40) + dice.pick(-1, 0, 0, size) for size in sizes}
    for name, tensor in _tensors(call).items():
        shape = [vast.get(size, size) for size in tensor.shape]
        if math.prod(max(size, 1) for size in shape) >= 2**59:
            return None  # PyTorch cannot describe it.
        strides = [0 if n in vast else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        call = call.with_field(name, tensor.as_strided(shape, strides))
    return call, f"sizes become {vast}", "has|is|gives"


def vast_option(dice, call):
    """The outputs are left out, so that an option which sizes them is seen before they are allocated."""
    parameters = inspect.signature(call.operator).parameters
    names = [name for name, parameter in parameters.items() if parameter.annotation in (int, int | None)]
    if not names:
        return None
    name = dice.choice(names)
    value = dice.pick(-1, 1) * (2 ** dice.pick(31, 32, 40, 62) + dice.pick(1, 16, 32))
    if name in _SIZE_OPTIONS and dice.chance():
        value = 2 ** dice.randint(17, 31) - 1
    outputs = {"out", *_MORE_OUTPUTS.get(call.operator.__name__, ())} & parameters.keys()
    return call.but(**dict.fromkeys(outputs) | {name: value}), f"{name} becomes {value}", f"is {value}"


SPOILERS = (
    *(wrong_rank, wrong_size, wrong_type, wrong_device),
    *(overlapping_output, output_over_itself, vast_sizes, vast_option),
)
