"""Moves the tensors of a call to drawn strides and addresses, each on its own."""

import collections
import dataclasses

import torch

from tenon._testing.call import Call
from tenon._testing.memory import Mirror, poisoned
from tenon.reference._numbers import bits

_ANY_STRIDES = {
    *("lse", "lse_a", "lse_b", "part_lse", "x_scale", "cache.k_scale", "cache.v_scale"),
    *("out.scales", "x.scales", "weight.scales"),
}
_MERGED_RANK = {"linear": 3} | dict.fromkeys(
    ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm", "gated_activation"), 4
)


def _freedom(call, name, tensor):
    """What docs/operators.md allows: "any" strides, dense "rows", rows "in order", or "contiguous"."""
    operator, field = call.operator.__name__, name.rpartition(".")[2]
    shuffled = (
        call.arguments.get("layout") == "shuffled" and "weight" in name.split(".") and field != "scales"
    )
    if shuffled or operator == "convert_fp8" or (operator.startswith("shuffle") and name == "out"):
        return "contiguous"
    if operator == "moe" and field == "scales":
        if call.arguments.get("shuffled_scales"):
            return "contiguous"
        return "any" if tensor.dtype == torch.float32 else "rows"
    if name in _ANY_STRIDES or (operator == "batched_linear" and name != "out"):
        return "any"
    return "in order" if tensor.dim() >= _MERGED_RANK.get(operator, 9) else "rows"


def _layout(dice, tensor, freedom, unit):
    """Return strides and an offset. Gaps and the offset are multiples of `unit` elements."""
    axes = list(range(tensor.dim()))  # From the slowest to the fastest
    if freedom == "any" and dice.chance():
        dice.shuffle(axes)
    elif freedom in ("any", "rows"):
        axes[:-1] = dice.sample(axes[:-1], len(axes) - 1)
    gapped = {"contiguous": [], "in order": axes[-2:-1], "rows": axes[:-1], "any": axes}[freedom]
    strides, reach = [0] * tensor.dim(), 1
    for axis in reversed(axes):
        if axis in gapped and (axis != axes[-1] or dice.chance(0.1)):
            reach = (-(-reach // unit) + dice.pick(0, 0, 1, 3)) * unit
        strides[axis] = reach
        reach *= tensor.shape[axis]
    return strides, dice.randrange(8) * unit


def _copy(tensor, strides, offset):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    copy = poisoned((span,), tensor.dtype, offset=offset).as_strided(tensor.shape, strides)
    bits(copy).copy_(bits(tensor))
    return copy


@dataclasses.dataclass
class _Moved:
    """`tensor` must hold what `expectations` ask of `home`, the tensor that it replaces."""

    tensor: torch.Tensor
    home: torch.Tensor
    expectations: list

    def fault(self, result):
        mirror = Mirror(self.home.device)
        bits(mirror(self.home)).copy_(bits(result))
        return "; ".join(Call(lambda values: None, self.home).expect(*self.expectations).faults(mirror))


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _follow(expectations, moves):
    kept = [e for e in expectations if _memory(e.tensor) not in moves]
    for memory, (home, copy) in moves.items():
        if own := [e for e in expectations if _memory(e.tensor) == memory]:
            kept.append(_Moved(copy, home, own))
    return kept


def scattered(call, dice):
    """Return the same call on other memory. Slices of one allocation stay as the builder laid them out.

    Fast paths need every tensor aligned, so most draws misalign none or only one.
    """
    sharers = collections.defaultdict(dict)
    for name, tensor in call.tensors().items():
        if tensor.numel():
            sharers[_memory(tensor)][name] = tensor
    odd = dice.pick([], [], dice.sample(list(sharers), min(len(sharers), 1)), list(sharers))
    result, moves = call.but(), {}
    for memory, views in sharers.items():
        name, home = next(iter(views.items()))
        if all(view is home for view in views.values()):
            unit = dice.pick(1, 1, 2, 4) if memory in odd else 16 // home.itemsize
            moves[memory] = home, _copy(home, *_layout(dice, home, _freedom(call, name, home), unit))
            for alias in views:
                result = result.with_field(alias, moves[memory][1])
    if call.on_hopper:
        result.on_hopper = lambda: _follow(call.on_hopper(), moves)
    return result.expect(*_follow(call.expectations, moves))
