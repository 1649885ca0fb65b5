"""What fuses with what. A rule is given a node, tries to fold it into its reader, and says whether it did.

Each rule removes one launch. Longer chains fuse a step at a time, so the order of `RULES` matters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tenon._library import ops
from tenon._limits import BLOCK
from tenon.fusion._call import Call, Output
from tenon.fusion._flow import Link, as_before, buffer, only_reader
from tenon.fusion._graph import aten, fake, insert, is_view, region, reshaped_like, size
from tenon.fusion._merge import Merge
from tenon.fusion._region import equal

_PER_TENSOR = -1
_QUANTISED_OUTPUT = ("codes", "scales", "static_scale", "group", "rule")


def _rope_into_cache_write(node: Node) -> bool:
    """`rope_and_cache` leaves k_out unwritten where a slot is skipped, so only the cache may read k."""
    rope = Call.parse(node, "rope")
    if rope is None or rope["k_out"] is None or rope["k"] is None:
        return False
    link = only_reader(rope, "k_out")
    if link is None or (link.consumer.name, link.argument) != ("write_cache", "k"):
        return False
    write = link.consumer
    if not equal(fake(rope["k"]).shape, fake(write["k"]).shape):
        return False
    late = write.without("k") | {"v": as_before(rope, write["v"], write.node)}
    return _merge(write.sibling("rope_and_cache"), rope, link, rope.without("k_out"), late)


def _head_norm_into_rope(node: Node) -> bool:
    """RoPE has one plain, weighted norm for q and one for k, and they share an epsilon."""
    norm = Call.parse(node, "rms_norm")
    if norm is None or norm["weight"] is None or not _is_plain(norm):
        return False
    link = only_reader(norm, "out")
    if (
        link is None
        or link.consumer.name not in ("rope", "rope_and_cache")
        or link.argument not in ("q", "k")
    ):
        return False
    rope, side = link.consumer, link.argument
    has_norm = rope["q_norm_weight"] is not None or rope["k_norm_weight"] is not None
    if rope[f"{side}_norm_weight"] is not None or (has_norm and rope["norm_eps"] != norm["eps"]):
        return False
    heads = reshaped_like(rope.node, norm["x"], rope[side])
    if heads is None:
        return False
    early = {side: heads, f"{side}_norm_weight": norm["weight"], "norm_eps": norm["eps"]}
    return _merge(rope.sibling(rope.name), norm, link, early, rope.without(*early))


def _norm_into_quantiser(node: Node) -> bool:
    norm = Call.parse(node, "rms_norm")
    if norm is None or (link := _only_quantiser(norm)) is None:
        return False
    quantiser = link.consumer
    rows = _as_matrices(quantiser.node, norm.pick("x", "residual", "residual_out"), quantiser["x"])
    if rows is None:
        return False
    early = rows | norm.pick("weight", "eps", "weight_offset", "round_steps") | {"second_eps": 0.0}
    return _merge(ops.rms_norm_quantize.default, norm, link, early, quantiser.pick(*_QUANTISED_OUTPUT))


def _add_into_norm(node: Node) -> bool:
    """The sum may have any readers, since the fused call writes it out as the new residual."""
    if not _is_residual_add(node) or (norm := _first_quantising_norm(node, node)) is None:
        return False
    x, residual = node.args
    total = _home_of_sum(node, norm.node)
    early = _as_matrices(norm.node, {"x": x, "residual": residual, "residual_out": Output(total)}, norm["x"])
    if early is None:
        return False
    late = norm.without(*early)
    return Merge(ops.rms_norm_quantize.default, node, norm, early, late, {node: total}).apply()


def _activation_into_quantiser(node: Node) -> bool:
    activation = Call.parse(node, "gated_activation")
    if activation is None or (link := _only_quantiser(activation)) is None:
        return False
    quantiser, x = link.consumer, activation["x"]
    rows, width = fake(quantiser["x"]).shape
    both_halves = fake(x).shape[-1]
    if not (equal([width], [both_halves // 2]) and region(x).reshapes_to([rows, both_halves])):
        return False
    if fake(x).dim() != 2:
        x = insert(quantiser.node, aten.reshape.default, x, [-1, size(quantiser.node, x, -1)])
    early = activation.without("out") | {"x": x}
    late = quantiser.pick(*_QUANTISED_OUTPUT)
    return _merge(ops.gated_activation_quantize.default, activation, link, early, late)


def _activation_into_linear(node: Node) -> bool:
    linear = Call.parse(node, "linear")
    if linear is None or linear["layout"] != "plain" or (link := only_reader(linear, "out")) is None:
        return False
    activation, x = link.consumer, fake(linear["x"])
    if activation.name != "gated_activation" or fake(activation["x"]).dtype != x.dtype:
        return False
    same_rows = equal(fake(activation["x"]).shape, linear["out"].region.shape)
    if not same_rows or (x.dim() > 2 and not activation["out"].region.is_contiguous()):
        return False
    return _merge(
        ops.gated_linear.default, linear, link, linear.pick("x", "weight", "bias"), activation.without("x")
    )


def _quantiser_into_linear(node: Node) -> bool:
    """Only in groups of 128, for a weight with block scales."""
    quantiser = Call.parse(node, "quantize")
    if quantiser is None or (quantiser["group"], quantiser["rule"], quantiser["live_rows"]) != (
        BLOCK,
        "exact",
        None,
    ):
        return False
    codes, scales = only_reader(quantiser, "codes"), only_reader(quantiser, "scales")
    if codes is None or scales is None or codes.consumer.node is not scales.consumer.node or scales.scatters:
        return False
    linear, x = codes.consumer, fake(quantiser["x"])
    if (linear.name, codes.argument, scales.argument) != ("scaled_linear", "x", "x_scale"):
        return False
    weight = fake(linear["weight"])
    blocks = [(length + BLOCK - 1) // BLOCK for length in (weight.shape[0], x.shape[-1])]
    if (
        x.itemsize != 2
        or not weight.is_floating_point()
        or not equal(fake(linear["weight_scale"]).shape, blocks)
    ):
        return False
    if not equal(x.shape, fake(linear["x"]).shape):
        return False
    return _merge(
        ops.quantizing_linear.default, quantiser, codes, quantiser.pick("x"), linear.without("x", "x_scale")
    )


def _norm_beside_norm(node: Node) -> bool:
    """Two norms of one matrix's columns, such as MLA's latents. The earlier waits for the later."""
    norm = Call.parse(node, "rms_norm")
    if norm is None or not _is_plain(norm) or fake(norm["x"]).dim() != 2:
        return False
    later = node.next
    while later.op != "output" and Call.parse(later) is None:
        later = later.next
    other = Call.parse(later, "rms_norm") or Call.parse(later, "rms_norm_quantize")
    if (
        other is None
        or other.arguments.get("second_x") is not None
        or buffer(other["x"]) is not buffer(norm["x"])
    ):
        return False
    first, second = fake(other["x"]), fake(norm["x"])
    if first.dim() != 2 or first.dtype != second.dtype or not equal(first.shape[:1], second.shape[:1]):
        return False
    late = other.without("second_x", "second_weight", "second_out", "second_eps")
    if other.name == "rms_norm":
        late = other.without("out") | {"normed": other["out"], "group": 0, "rule": "exact"}
    early = {f"second_{key}": norm[key] for key in ("x", "weight", "out", "eps")}
    return Merge(ops.rms_norm_quantize.default, node, other, early, late, norm.versions()).apply()


RULES: dict[str, Callable[[Node], bool]] = {
    "rope_cache": _rope_into_cache_write,
    "head_norm_rope": _head_norm_into_rope,
    "norm_quantize": _norm_into_quantiser,
    "add_norm": _add_into_norm,
    "activation_quantize": _activation_into_quantiser,
    "linear_activation": _activation_into_linear,
    "quantize_linear": _quantiser_into_linear,
    "two_norms": _norm_beside_norm,
}


def _is_plain(norm: Call) -> bool:
    return norm["residual"] is None and norm["weight_offset"] == 0 and not norm["round_steps"]


def _merge(target: Any, producer: Call, link: Link, early: dict[str, Any], late: dict[str, Any]) -> bool:
    return Merge(
        target, producer.node, link.consumer, early, late, producer.versions(), link.scatters
    ).apply()


def _only_quantiser(producer: Call) -> Link | None:
    """A fused quantiser takes every row, and cannot compute a scale for the whole tensor."""
    link = only_reader(producer, "out")
    if link is None or (link.consumer.name, link.argument) != ("quantize", "x"):
        return None
    quantiser = link.consumer
    computes_one_scale = quantiser["group"] == _PER_TENSOR and quantiser["static_scale"] is None
    if computes_one_scale or quantiser["live_rows"] is not None or fake(quantiser["x"]).dim() != 2:
        return None
    return link


def _as_matrices(before: Node, tensors: dict[str, Any], matrix: Node) -> dict[str, Any] | None:
    """View a norm's x, residual and residual_out in the shape of `matrix`, if no copy is needed."""
    views: dict[str, Any] = {
        key: reshaped_like(before, tensors[key], matrix) for key in ("x", "residual") if tensors[key]
    }
    if None in views.values():
        return None
    output = tensors["residual_out"]
    if output is not None and len(output.region.shape) != 2:
        offset = output.region.offset
        if not (output.region.is_contiguous() and isinstance(offset, int)):
            return None
        rows, width = (size(before, views["x"], dim) for dim in (0, 1))
        output = Output(output.base, {"size": (rows, width), "stride": (width, 1), "storage_offset": offset})
    return views | {"residual_out": output}


def _is_residual_add(node: Node) -> bool:
    """Say whether the node adds two tensors of one shape, type and device, each with dense rows."""
    if node.target is not aten.add.Tensor or node.kwargs.get("alpha", 1) != 1:
        return False
    total = fake(node)
    return region(node).is_contiguous() and all(
        isinstance(term, torch.Tensor)
        and (term.dtype, term.device) == (total.dtype, total.device)
        and equal(term.shape, total.shape)
        and equal(term.stride()[-1:], [1])
        for term in fake(node.args)
    )


def _first_quantising_norm(total: Node, view: Node) -> Call | None:
    """Find a `rms_norm_quantize` of all of `total`, with no residual yet, among the users of its view."""
    for user in view.users:
        if is_view(user):
            norm = _first_quantising_norm(total, user)
        elif (norm := Call.parse(user, "rms_norm_quantize")) and not (
            norm["x"] is view and norm["residual"] is None and region(view).matches(region(total))
        ):
            norm = None
        if norm is not None:
            return norm
    return None


def _home_of_sum(add: Node, before: Node) -> Node:
    """Return the term that `+=` overwrites in an input of the graph, or else a new tensor."""
    updated = [user.args[0] for user in add.users if user.target is aten.copy_.default]
    terms = [term for term in add.all_input_nodes if buffer(term) in updated]
    if len(terms) == 1 and not is_view(terms[0]) and region(terms[0]).matches(region(add)):
        return terms[0]
    total = fake(add)
    shape = [size(before, add.all_input_nodes[0], dim) for dim in range(total.dim())]
    return insert(before, aten.empty.memory_format, shape, dtype=total.dtype, device=total.device)
