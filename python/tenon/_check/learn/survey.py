"""Lists a traced model's layers: what Tenon would run for each, or why it would not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from tenon._check.layers import (
    Gemm,
    Layer,
    in_lacking_format,
)
from tenon._check.learn.attention import attention_layers
from tenon._check.learn.delta import delta_layers
from tenon._check.learn.hollow import Flow
from tenon._check.learn.kimi_k3 import MixingNorm
from tenon._check.learn.ledger import Ledger, parent
from tenon._check.learn.mlp import mlp_layers, moe_layer, routing_layer
from tenon._check.learn.trace import (
    AttentionEvent,
    Event,
    GemmEvent,
    MoeEvent,
    NormEvent,
)
from tenon._checkpoint.formats import PLAIN


def survey(ledger: Ledger) -> list[Layer]:
    """Attention, MLPs and experts are read first, as they decide how their linear layers and norms run."""
    events = ledger.trace.events
    blocks = {event: list(_block(ledger, event)) for event in events}
    layers = []
    for event in events:
        layers += blocks[event]
        if isinstance(event, GemmEvent):
            layers.append(_product(ledger, event))
        elif isinstance(event, NormEvent) and not blocks[event]:  # Or else it is a part of that layer.
            layers.append(_norm(ledger, event))
    return [*layers, *_rest(ledger)]


def _block(ledger: Ledger, event: Event) -> Iterable[Layer]:
    if isinstance(event, AttentionEvent):
        return attention_layers(ledger, event)
    if isinstance(event, NormEvent):
        return delta_layers(ledger, event)
    if isinstance(event, MoeEvent):
        return routing_layer(ledger, event), moe_layer(ledger, event)
    return mlp_layers(ledger, event) if isinstance(event, GemmEvent) else ()


def _product(ledger: Ledger, event: GemmEvent) -> Layer:
    module, linear = ledger.modules[event.path], ledger.linears[event]
    bias = getattr(module, "bias", None) if event.biased or isinstance(module, nn.Linear) else None
    weights = ledger.count([event.weight, bias])
    if linear.format.is_lacking:
        return in_lacking_format(event.path, "linear", weights, linear.format)
    siblings = (ledger.linears[x] for x in ledger.readers[event.flow] if parent(x.path) == parent(event.path))
    widths = tuple(x.n for x in siblings if (x.part, x.format, x.k) == (linear.part, linear.format, linear.k))
    options: dict[str, Any] = {"comes_quantized": _norm_quantizes(ledger, event.flow)} | linear.options
    products = Gemm(linear.part, widths, linear.k, linear.format, bias is not None, **options)
    return Layer(event.path, f"linear, {linear.format}", weights, (products, *linear.others))


def _norm_quantizes(ledger: Ledger, flow: Flow) -> bool:
    source = next(iter(flow.sources), None)
    return isinstance(source, NormEvent) and source.result is flow and ledger.reader_of(source) != PLAIN


def _norm(ledger: Ledger, event: NormEvent) -> Layer:
    module = ledger.modules[event.path]
    weights = ledger.count(module.parameters())
    if event.norm is None:
        ledger.explained |= {step for step in ledger.trace.steps if step.path == event.path}
        return Layer(event.path, type(module).__name__, weights, gap="Tenon has no such norm")
    if isinstance(module, MixingNorm):
        after = () if module.mix.normed else (event.norm,)
        return Layer(event.path, "attention residual", weights, (module.mix, *after))
    adds = len(event.flow.sources) > 1 and event.norm.rows == 1
    alone = event.norm._replace(adds_residual=adds, reader=ledger.reader_of(event))
    kind = "LayerNorm" if alone.centred else "RMSNorm"
    return Layer(event.path, kind, weights, (ledger.fused_norms.get(event, alone),))


def _rest(ledger: Ledger) -> Iterator[Layer]:
    """Yield all that no operator accounts for: other weights, and what modules do in their own code."""
    functions: dict[str, dict[str, None]] = defaultdict(dict)
    for step in ledger.trace.steps:
        if step not in ledger.explained:
            functions[step.path][step.function] = None
    ran = {path.rsplit(".", up)[0] for path in ledger.trace.ran for up in range(path.count(".") + 1)}
    for path, module in ledger.modules.items():
        kind, weights = type(module).__name__, ledger.count(module.parameters(recurse=path not in ran))
        if path in functions:
            gap = f"its own code computes {', '.join(sorted(functions[path]))}"
        elif path in ran and isinstance(module, nn.Embedding):
            gap = "the lookup stays in PyTorch"
        elif weights:
            gap = (
                "its weights are applied by the model's own code"
                if path in ran
                else "text does not pass through it"
            )
        else:
            continue
        yield Layer(path or "(the model)", kind, weights, gap=gap)
