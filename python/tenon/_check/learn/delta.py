"""Reads a layer of linear attention: its convolution, the gated delta rule and the gated norm."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tenon._check.layers import Layer
from tenon._check.learn import identify, limits
from tenon._check.learn.ledger import Ledger, leaf, parent
from tenon._check.learn.trace import GemmEvent, NormEvent


class _Projected(NamedTuple):
    """What the layer's products gave. `part_of` names each that ranks divide, by the engine's fused layer."""

    inputs: identify.DeltaInputs
    part_of: dict[str, str]


def delta_layers(ledger: Ledger, norm: NormEvent) -> Iterator[Layer]:
    """Yield nothing unless `norm` ends a layer that computes what Tenon's reference does."""
    path = parent(norm.path)
    module: Any = ledger.modules[path]
    conv = getattr(module, "conv1d", None)
    if not isinstance(conv, nn.Conv1d) or norm.gated is None:
        return
    own = {leaf(x.path): x for x in ledger.linears if x.path.startswith(f"{path}.")}
    projected = _projected(module, own, norm.gated.shape[2])
    gates = getattr(module, "forget_gate", module)
    whole = projected and identify.delta(projected.inputs, conv, gates, ledger.modules[norm.path], norm.gated)
    if not projected or not whole:
        return

    layer = whole._replace(
        key_heads=ledger.ranks.share(whole.key_heads, "key heads of linear attention"),
        value_heads=whole.value_heads // ledger.ranks.count,
    )
    for name, part in projected.part_of.items():
        linear = ledger.linears[own[name]]
        linear.n, linear.part = linear.n // ledger.ranks.count, part
    for output in (x for x in own.values() if norm in x.flow.sources):
        linear = ledger.linears[output]
        linear.k, linear.part = ledger.ranks.columns(linear.k, output.path, linear.format), "o"

    ledger.explained |= {step for step in ledger.trace.steps if f"{step.path}.".startswith(f"{path}.")}
    weights = ledger.count([conv.weight, gates.A_log, gates.dt_bias, *ledger.modules[norm.path].parameters()])
    gap = limits.of_delta(layer)
    yield Layer(path, "linear attention", weights, () if gap else (layer,), gap)


def _projected(module: Any, own: dict[str, GemmEvent], value_size: int) -> _Projected | None:
    """Names only suggest what to try: those of Qwen3.5, Qwen3-Next and Kimi."""
    rows: dict[str, Tensor] = {name: event.out for name, event in own.items()}
    if own.keys() >= {"in_proj_qkvz", "in_proj_ba"} and hasattr(module, "fix_query_key_value_ordering"):
        mixed = module.fix_query_key_value_ordering(rows["in_proj_qkvz"][None], rows["in_proj_ba"][None])
        q, k, v, gate, b, a = (x[0].flatten(1) for x in mixed)
        parts = {"in_proj_qkvz": "qkv, z", "in_proj_ba": "b, a"}
    elif own.keys() >= {f"in_proj_{name}" for name in ("qkv", "z", "b", "a")}:
        gate, b, a = (rows[f"in_proj_{name}"] for name in "zba")
        width = (rows["in_proj_qkv"].shape[1] - gate.shape[1]) // 2
        q, k, v = rows["in_proj_qkv"].tensor_split([width, 2 * width], 1)
        parts = {"in_proj_qkv": "qkv, z", "in_proj_z": "qkv, z", "in_proj_b": "b, a", "in_proj_a": "b, a"}
    elif own.keys() >= {f"{name}_proj" for name in ("q", "k", "v", "b", "f_b", "g_b")}:
        q, k, v, b, a, gate = (rows[f"{name}_proj"] for name in ("q", "k", "v", "b", "f_b", "g_b"))
        parts = {
            f"{name}_proj": "qkv" if name in "qkv" else name for name in ("q", "k", "v", "b", "f_b", "g_b")
        }
    else:
        return None
    key_size = getattr(module, "head_k_dim", value_size)
    if q.shape[1] % key_size or v.shape[1] != b.shape[1] * value_size:
        return None
    q, k = (x.unflatten(1, (-1, key_size)) for x in (q, k))
    v, gate = (x.unflatten(1, (-1, value_size)) for x in (v, gate))
    a = a if a.shape == b.shape else a.unflatten(1, (-1, key_size))
    return _Projected(identify.DeltaInputs(q, k, v, a, b, gate), parts)
