"""Reads the layers of an MLP, and of a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch

from tenon._check.layers import (
    Activation,
    Experts,
    Gemm,
    Layer,
    in_lacking_format,
)
from tenon._check.learn import identify, limits
from tenon._check.learn.ledger import Ledger, leaf, parent
from tenon._check.learn.names import experts_format
from tenon._check.learn.trace import (
    GemmEvent,
    MoeEvent,
    expert_sizes,
)
from tenon._checkpoint.formats import PLAIN
from tenon._testing.models import Moe


def mlp_layers(ledger: Ledger, down: GemmEvent) -> Iterator[Layer]:
    """If this is an MLP's last layer, divide the MLP among the ranks and yield its activation."""
    path, inner = parent(down.path), len(down.x)
    ups = [x for x in down.flow.sources if isinstance(x, GemmEvent) and parent(x.path) == path]
    sizes = [len(up.out[0]) for up in ups]
    if len(ups) != len(down.flow.sources) or sizes not in ([inner], [inner] * 2, [2 * inner]):
        return
    if len({up.flow for up in ups}) > 1 or not down.flow.steps:
        return
    role, last = "shared " if "shared" in leaf(path) else "", ledger.linears[down]
    last.k, last.part = ledger.ranks.columns(inner, down.path, last.format), f"{role}down"
    for up in (ledger.linears[each] for each in ups):
        up.n, up.part = up.n // ledger.ranks.count, role + ("up" if sizes == [inner] else "gate, up")
    rows = [up.out[0] for up in ups]
    pairs = identify.halves(torch.cat(rows)) if sizes != [inner] else []
    if options := identify.activation([ledger.modules[path], ledger.trace.model], pairs, down.x):
        ledger.explained |= down.flow.steps
        last.options["comes_quantized"] = True
        first = ledger.linears[ups[0]]
        product = Gemm(first.part, (2 * last.k,), first.k, first.format, ups[0].biased)
        gate = Activation(last.k, options, PLAIN if last.format.is_lacking else last.format, product)
        yield Layer(path, f"gated {options['activation']}", 0, (gate,))


def routing_layer(ledger: Ledger, event: MoeEvent) -> Layer:
    path, experts = parent(event.path), expert_sizes(ledger.modules[event.path])[0]
    ledger.explained |= event.flow.steps
    routers = [x for x in event.flow.sources if isinstance(x, GemmEvent)]
    for router in (ledger.linears[each] for each in routers):
        router.format, router.part, router.options = PLAIN, "router", {"out_dtype": torch.float32}
    found = None
    if len(event.flow.sources) == 1 and routers and routers[0].out.shape == (len(event.ids), experts):
        owners = [x for name, x in ledger.modules[path].named_modules() if "expert" not in name]
        owners += [ledger.modules[routers[0].path], ledger.trace.model]
        found = identify.routing(owners, routers[0].out, event.weights, event.ids)
    if found is None:
        return Layer(path, "routing", gap="Tenon has no such rule for choosing or weighing experts")
    routing, bias = found
    gap = limits.of_moe(routing.experts, routing.top_k)
    return Layer(
        path, f"routing, {routing.rule['scoring']}", ledger.count([bias]), () if gap else (routing,), gap
    )


def moe_layer(ledger: Ledger, event: MoeEvent) -> Layer:
    module: Any = ledger.modules[event.path]
    count, width, inner = expert_sizes(module)
    gated, weights = getattr(module, "has_gate", True), ledger.count(module.parameters())
    format = experts_format(ledger.quantization, ledger.names, event.path, count, gated)
    if format.is_lacking:
        return in_lacking_format(event.path, "experts", weights, format)
    activation = _experts_activation(module, gated)
    gap = limits.of_moe(count, event.ids.shape[1])
    if activation is None:
        gap = "Tenon has no such activation"
    elif getattr(module, "has_post_expert_norm", False) or getattr(module, "zero_expert_num", 0):
        gap = "Tenon's experts are only two products and an activation"
    if gap or activation is None:
        return Layer(event.path, "experts", weights, gap=gap)
    inner, format = ledger.ranks.expert(inner, format)
    biased, weight_first = getattr(module, "has_bias", False), not hasattr(module, "has_gate")
    sizes = Moe(count, event.ids.shape[1], width, inner)
    layer = Experts(sizes, activation, format, gated, biased, weight_first)
    return Layer(event.path, f"experts, {format}", weights, (layer,))


def _experts_activation(module: Any, gated: bool) -> dict[str, Any] | None:
    row = torch.linspace(-4, 4, 256).sinh()[torch.arange(256) * 37 % 256]
    if not gated:
        return identify.activation([module], [(row, torch.ones_like(row))], module.act_fn(row))
    apply = getattr(module, "_apply_gate", lambda x: module.act_fn(x[:, :128]) * x[:, 128:])
    try:
        return identify.activation([module], identify.halves(row), apply(row[None])[0])
    except (RuntimeError, TypeError):  # It has weights of its own, or takes more than gate and up.
        return None
