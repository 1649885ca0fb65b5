"""Reads the layers of an attention module: RoPE, the cache, attention, and how its products are divided."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tenon._check.layers import (
    CacheWrite,
    Gemm,
    Indexer,
    Layer,
    Mla,
    MlaNorms,
    MlaUp,
    MlaWrite,
    Norm,
    OutputGate,
    Rope,
    SparseMla,
    Style,
)
from tenon._check.learn import identify, limits
from tenon._check.learn.hollow import Flow
from tenon._check.learn.ledger import Ledger, leaf, origins_of, parent
from tenon._check.learn.trace import (
    AttentionEvent,
    GemmEvent,
    NormEvent,
)
from tenon._limits import INDEX_SIZE

_MLA_SIZES = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
_INDEXER_PARTS = {"wq_b", "wk", "k_norm", "weights_proj"}
_INDEXER_FUNCTIONS = {"matmul", "relu", "topk", "sort"}


def attention_layers(ledger: Ledger, event: AttentionEvent) -> Iterator[Layer]:
    module: Any = ledger.modules[event.path]
    own = {leaf(x.path): x for x in ledger.linears if parent(x.path) == event.path}
    is_mla = "kv_b_proj" in own and all(hasattr(module, name) for name in _MLA_SIZES)
    yield from _mla(ledger, event, module, own) if is_mla else _grouped(ledger, event, module)
    for output in (x for x in ledger.linears if event in x.flow.sources):
        linear = ledger.linears[output]
        if linear.k == event.layer.heads.query * event.layer.heads.value_size:
            linear.k, linear.part = ledger.ranks.columns(linear.k, output.path, linear.format), "o"
            gates = origins_of(output.flow).difference(*map(origins_of, event.flows))
            for gate in (ledger.linears[x] for x in gates if parent(x.path) == event.path):
                gate.n //= 1 if gate.n % ledger.ranks.count else ledger.ranks.count
            yield from _output_gate(ledger, event, output)


def _output_gate(ledger: Ledger, event: AttentionEvent, output: GemmEvent) -> Iterator[Layer]:
    """The gate is a product of its own, or follows each head in the queries' product."""
    heads, size = event.out.shape
    rows = (x.out[0] for x in origins_of(output.flow) if x.out.shape[1] in (heads * size, 2 * heads * size))
    if any(identify.is_gated(output.x, event.out, row.view(heads, -1)[:, -size:]) for row in rows):
        ledger.explained |= {step for step in output.flow.steps if step.function == "sigmoid"}
        yield Layer(event.path, "output gate", 0, (OutputGate(ledger.linears[output].k),))


def _grouped(ledger: Ledger, event: AttentionEvent, module: Any) -> Iterator[Layer]:
    whole, heads = event.layer.heads, ledger.ranks.heads(event.layer.heads)
    origins = [origins_of(flow) for flow in event.flows]
    for product in (x for x in set().union(*origins) if parent(x.path) == event.path):
        share, total = (
            sum(n for n, each in zip((x.query, x.kv, x.kv), origins, strict=True) if product in each)
            for x in (heads, whole)
        )
        linear = ledger.linears[product]
        linear.n, linear.part = linear.n * share // total, "qkv"
    if gap := "Tenon's sparse attention is latent" if event.is_sparse else limits.of_heads(heads):
        yield Layer(event.path, "attention", gap=gap)
        return
    yield from _cache_write(ledger, event, CacheWrite(heads, None))
    layer = event.layer._replace(heads=heads)
    sinks = ledger.count([getattr(module, "sinks", None)] if layer.sinks and not event.gap else [])
    kind = "attention" + (f", window {layer.window}" if layer.window else "")
    yield Layer(event.path, kind, sinks, () if event.gap else (layer,), event.gap)


def _cache_write(ledger: Ledger, event: AttentionEvent, write: CacheWrite) -> Iterator[Layer]:
    q_norm, k_norm = (_only_norm(flow) for flow in event.flows[:2])
    q, turned_first = event.q, False
    if q_norm and q_norm.heads is not None and identify.varies(event.q):
        turned_first = _rope(ledger, q_norm.heads) is not None
        q = q_norm.heads if turned_first else q
    write = write._replace(rope=_rope(ledger, q))
    if identify.varies(q) and write.rope is None:
        yield Layer(event.path, "position encoding", gap="it is not RoPE as Tenon has it")
    if write.rope and q_norm and k_norm and _is_plain(q_norm, write.heads.key_size) and k_norm.norm:
        # A rotation keeps a head's length, so a norm without weights may come before it or after.
        in_order = not turned_first or not any(True for _ in ledger.modules[q_norm.path].parameters())
        if in_order and _is_plain(k_norm, write.heads.key_size):
            write = write._replace(norm_eps=k_norm.norm.eps)
            ledger.fused_norms |= {q_norm: write, k_norm: write}
    yield Layer(event.path, "RoPE, cache" if write.rope else "cache", 0, (write,))


def _rope(ledger: Ledger, x: Tensor) -> Rope | None:
    return identify.rope(x, ledger.rope_widths) if identify.varies(x) else None


def _mla(ledger: Ledger, event: AttentionEvent, module: Any, own: dict[str, GemmEvent]) -> Iterator[Layer]:
    heads = ledger.ranks.share(event.layer.heads.query, "attention heads")
    query = max(origins_of(event.flows[0]), key=lambda x: x.out.shape[1])
    rank, nope, rope, value = (getattr(module, name) for name in _MLA_SIZES)
    turned = event.q[..., nope:]
    style = _mla_style(ledger, turned, query.out[0].view(len(turned), -1)[:, nope : nope + rope])
    sizes = Mla(heads, rank, nope, rope, value, style)
    _mla_products(ledger, own, query, sizes)
    _mla_norms(ledger, query, own["kv_b_proj"], sizes)
    if gap := limits.of_mla(sizes):
        yield Layer(event.path, "latent attention", gap=gap)
        return
    if identify.varies(turned) and style is None:
        yield Layer(event.path, "position encoding", gap="it is not RoPE as Tenon has it")
    yield Layer(event.path, "RoPE, cache" if style else "cache", 0, (MlaWrite(sizes),))
    gap, layer = event.gap, event.layer
    if not gap and (layer.window or layer.soft_cap or layer.sinks or not layer.causal):
        gap = "Tenon's is causal, with no window, cap or sinks"
    if not event.is_sparse:
        yield Layer(event.path, "latent attention", 0, () if gap else (sizes,), gap)
        return
    top_k = module.config.index_topk
    gap = gap or limits.of_indexer(0, top_k)
    yield Layer(event.path, "sparse latent attention", 0, () if gap else (SparseMla(sizes, top_k),), gap)
    yield from _indexer(ledger, f"{event.path}.indexer", top_k)


def _indexer(ledger: Ledger, path: str, top_k: int) -> Iterator[Layer]:
    """It is known by its parts and the functions that it calls. A layer may use an earlier one's choice."""
    module: Any = ledger.modules.get(path)
    if module is None or {name for name, _ in module.named_children()} != _INDEXER_PARTS:
        return
    steps = {step for step in ledger.trace.steps if step.path == path}
    if module.wk.out_features == INDEX_SIZE and {step.function for step in steps} <= _INDEXER_FUNCTIONS:
        ledger.explained |= steps
        heads = module.weights_proj.out_features
        gap = limits.of_indexer(heads, top_k)
        yield Layer(path, "indexer", 0, () if gap else (Indexer(heads, top_k),), gap)


def _mla_style(ledger: Ledger, turned: Tensor, before: Tensor) -> Style | None:
    """DeepSeek's code moves interleaved pairs into halves as it turns them."""
    if (rope := _rope(ledger, turned)) is None or rope.width != turned.shape[2]:
        return None
    return rope.style if identify.is_multiple(turned[:, 0], before) else "gptj"


def _mla_products(ledger: Ledger, own: dict[str, GemmEvent], query: GemmEvent, sizes: Mla) -> None:
    for name in ("q_proj", "q_a_proj", "kv_a_proj_with_mqa"):
        if name in own:
            ledger.linears[own[name]].part = "q_a, kv_a" if "q_a_proj" in own else "q, kv_a"
    q, up = ledger.linears[query], ledger.linears[own["kv_b_proj"]]
    q.n, q.part = q.n // ledger.ranks.count, q.part if leaf(query.path) == "q_proj" else "q_b"
    up.n, up.part = up.n // ledger.ranks.count, "kv_b"
    up.options = {"only_in": "prefill", "comes_quantized": False}
    # vLLM keeps this layer's codes, and `tenon.transformers.load` widens them.
    up.others = (Gemm(up.part, (up.n,), up.k, only_in="prefill"),)
    up.others += (MlaUp(sizes),) if up.format.codes == "fp8" and up.format.inputs else ()


def _mla_norms(ledger: Ledger, query: GemmEvent, up: GemmEvent, sizes: Mla) -> None:
    q_norm, kv_norm = _only_norm(query.flow), _only_norm(up.flow)
    if q_norm is None or q_norm.norm is None or kv_norm is None or leaf(query.path) != "q_b_proj":
        return
    if _is_plain(q_norm, len(query.x)) and _is_plain(kv_norm, sizes.rank):
        both = MlaNorms((len(query.x), sizes.rank), q_norm.norm.eps, ledger.reader_of(q_norm))
        ledger.fused_norms |= {q_norm: both, kv_norm: both}


def _only_norm(flow: Flow) -> NormEvent | None:
    source = next(iter(flow.sources), None)
    return source if len(flow.sources) == 1 and isinstance(source, NormEvent) else None


def _is_plain(event: NormEvent, width: int) -> bool:
    return event.norm is not None and event.norm == Norm(width, event.norm.eps, rows=event.norm.rows)
