"""Turns a model's operations into the operator calls of a step."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from tenon._check.layers import (
    Activation,
    Attention,
    AttentionResidual,
    CacheWrite,
    Delta,
    Experts,
    Gemm,
    Indexer,
    Mla,
    MlaNorms,
    MlaUp,
    MlaWrite,
    Model,
    Norm,
    Operation,
    OutputGate,
    Routing,
    SparseMla,
    StepName,
)
from tenon._checkpoint.formats import FP8_CACHE, PLAIN, Format
from tenon._control import backend_of
from tenon._limits import BLOCK, INDEX_SIZE, MAX_LATENT, MAX_ROPE
from tenon._testing import (
    activation,
    attention,
    cache,
    delta,
    gate,
    gemm,
    mla,
    moe,
    norm,
    packed,
    quant,
    rope,
    routing,
    sparse,
)
from tenon._testing.call import Call
from tenon._testing.memory import BF16, FP32
from tenon._testing.models import Heads
from tenon.ops.packed import STRIP_ROWS

_PAGE = 64
_LONGEST_WINDOW = 32768  # A sequence is made to outgrow a sliding window up to this size.
_CPU_WEIGHTS = 2**28  # The reference takes a few seconds over so many of the experts' weights.

# Limits on an element's relative error. Rounding to bf16 costs up to 0.4%.
NO_ROUNDING, ONE_ROUNDING, SEVERAL_ROUNDINGS = 0.001, 0.01, 0.02
# An 8-bit intermediate that rounds the other way moves a whole row. If all did, it would move by about 4%;
# without one of 16 experts it moves by over 10%.
_ROW_NOISE = 0.06
_CHUNK_ROUNDINGS = 0.06  # A GPU's chunks of the delta rule pass through five products with bf16 operands.


class Step(NamedTuple):
    """A batch: each sequence's new tokens, and its length with them."""

    name: StepName
    queries: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.queries)


class Case(NamedTuple):
    """One call. `note` says how it falls short of the model's own.

    `limit` is for the elements of every output that `limits` does not name, and `row_limit` for a row's RMS.
    `layers` has the indices of the model's layers that make the call.
    """

    part: str
    shape: str
    build: partial[Call]
    limit: float = ONE_ROUNDING
    limits: Mapping[str, float] = {}
    row_limit: float | None = None
    weight_bytes: float = 0
    note: str = ""
    layers: tuple[int, ...] = ()


def steps(device: torch.device) -> list[Step]:
    """Return a decode step, and a prefill of a new sequence beside one that continues."""
    new, continued = (97, 31) if device.type == "cpu" else (777, 247)
    return [
        Step("decode", (1,) * 8, (1, 17, 64, 65, 300, 511, 1000, 2048)),
        Step("prefill", (new, continued), (new, continued + 200)),
    ]


def list_cases(model: Model, step: Step, device: torch.device) -> list[Case]:
    """Return the calls in the model's order, each once."""
    calls = _Calls(model, step, device)
    by_operation: dict[str, list[Case]] = {}
    cases: dict[tuple[str, Any], Case] = {}
    for index, layer in enumerate(model.layers):
        for operation in layer.operations:
            if (text := repr(operation)) not in by_operation:
                by_operation[text] = list(calls.of(operation))
            for case in by_operation[text]:
                first = cases.setdefault(key := (repr(case.build.keywords), case.build.func), case)
                cases[key] = first._replace(layers=(*first.layers, index))
    return list(cases.values())


def free_memory(device: torch.device) -> int:
    """Return the bytes that the GPU has free, or that the host has in all."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _label(format: Format, *sizes: int) -> str:
    return " x ".join(map(str, sizes)) + ("" if format == PLAIN else f", {format}")


def _fused(format: Format) -> Format:
    """Return what the operator before a layer writes. A whole tensor's scale is known only afterwards."""
    return PLAIN if format.inputs in (None, "tensor") or format.cap else format


def _bytes(format: Format, weights: int) -> float:
    return weights * (format.bits / 8 + (2 / format.group if format.group else 0))


def _packing(format: Format) -> dict[str, Any]:
    return {"format": format.codes, "group": format.group, "zeros": format.zeros}


def _codes(format: Format) -> torch.dtype | str:
    return torch.int8 if format.codes == "int8" else "fp8"


def _scheme(format: Format, bound: float = 4.0) -> dict[str, Any]:
    """Return how a layer's input is quantised. A static scale saturates at about `bound`."""
    if format.inputs == "static":
        return {"codes": _codes(format), "static": bound / (127 if format.codes == "int8" else 448)}
    return {"codes": _codes(format), "group": BLOCK if format.inputs == "block" else format.inputs}


class _Calls:
    def __init__(self, model: Model, step: Step, device: torch.device) -> None:
        self._step, self._device, self._tokens, self._dtype = step, device, step.tokens, model.dtype
        fp8 = model.cache == FP8_CACHE
        self._cache = ", fp8 cache" if fp8 else ""
        self._paged: dict[str, Any] = {"dtype": model.dtype, "page": _PAGE, "fp8": fp8}
        self._kv_cache = self._paged | {"scales": "scalar" if fp8 else None, "qkv": True}

    def of(self, operation: Operation) -> Iterator[Case]:
        makers: dict[type, Callable[[Any], Iterator[Case]]] = {
            Norm: self._norm,
            AttentionResidual: self._attention_residual,
            Activation: self._activation,
            Gemm: self._gemm,
            CacheWrite: self._cache_write,
            Attention: self._attention,
            MlaNorms: self._mla_norms,
            MlaWrite: self._mla_write,
            MlaUp: self._mla_up,
            Mla: self._mla,
            OutputGate: self._output_gate,
            SparseMla: self._sparse_mla,
            Indexer: self._indexer,
            Delta: self._delta,
            Routing: self._routing,
            Experts: self._moe,
        }
        return makers[type(operation)](operation)

    def _with_fp8(self, builder: Callable[..., Call], **settings: Any) -> partial[Call]:
        return partial(builder, lambda _: backend_of(self._device).fp8, **settings)

    def _norm(self, layer: Norm) -> Iterator[Case]:
        shape, format = (self._tokens * layer.rows, layer.width), _fused(layer.reader)
        settings: dict[str, Any] = {"dtype": self._dtype, "add": layer.adds_residual, "eps": layer.eps}
        if layer.centred:
            build = partial(norm.layer_norm_call, shape=shape, **settings)
        elif format == PLAIN:
            build = partial(norm.rms_norm_call, shape=shape, **settings, weight_offset=layer.weight_offset)
        else:
            settings["weight_offset"] = layer.weight_offset
            build = self._with_fp8(quant.norm_quantize_call, shape=shape, norm=settings, **_scheme(format))
        sizes = (layer.width,) if layer.rows == 1 else (layer.rows, layer.width)
        yield Case("add, norm" if layer.adds_residual else "norm", _label(format, *sizes), build)

    def _attention_residual(self, layer: AttentionResidual) -> Iterator[Case]:
        build = partial(
            gate.attention_residual_call,
            tokens=self._tokens,
            width=layer.width,
            banked=layer.banked,
            dtype=self._dtype,
            add=layer.adds,
            norm=layer.normed,
            keep="next" if layer.keeps else False,
            in_place=True,
            eps=layer.eps,
        )
        stages = {"add": layer.adds, "bank": layer.keeps, "mix": True, "norm": layer.normed}
        part = ", ".join(name for name, has in stages.items() if has)
        yield Case(part, f"{layer.banked + 1} x {layer.width}", build)

    def _activation(self, layer: Activation) -> Iterator[Case]:
        format, options = _fused(layer.reader), layer.options
        rows: dict[str, Any] = {"shape": (self._tokens, layer.inner), "dtype": self._dtype}
        rows["std"] = max(3.0, options.get("limit", 0))
        if format == PLAIN:
            build = partial(activation.activation_call, **rows, **options)
        else:
            build = self._with_fp8(
                quant.activation_quantize_call, **rows, options=options, **_scheme(format, bound=10)
            )
        yield Case(options["activation"], _label(format, layer.inner), build)
        if (product := layer.product) and product.format == layer.reader == PLAIN:
            sizes: dict[str, Any] = {"m": self._tokens, "n": layer.inner, "k": product.k}
            build = partial(
                gemm.gated_linear_call, **sizes, dtype=self._dtype, bias=product.biased, **options
            )
            part, (n,) = f"{product.part}, {options['activation']}", product.widths
            size = _bytes(PLAIN, n * product.k)
            yield Case(part, _label(PLAIN, n, product.k), build, SEVERAL_ROUNDINGS, weight_bytes=size)

    def _gemm(self, layer: Gemm) -> Iterator[Case]:
        if layer.only_in not in (None, self._step.name):
            return
        format = layer.format
        if format.inputs and not (layer.comes_quantized and _fused(format) == format):
            shape = self._tokens, layer.k
            build = self._with_fp8(quant.quantize_call, shape=shape, dtype=self._dtype, **_scheme(format))
            yield Case(layer.part, _label(format, layer.k), build)
        n, height = 0, STRIP_ROWS if format.is_weight_only else BLOCK if format.weights == "block" else 1
        for index, width in enumerate(layer.widths, 1):
            n += width
            if index == len(layer.widths) or width % height:
                yield self._product(layer, n)
                n = 0

    def _product(self, layer: Gemm, n: int) -> Case:
        format, bias = layer.format, self._dtype if layer.biased else None
        sizes: dict[str, Any] = {"m": self._tokens, "n": n, "k": layer.k, "bias": bias}
        if format == PLAIN:
            build = partial(gemm.linear_call, **sizes, dtype=self._dtype, out=layer.out_dtype)
            limit = NO_ROUNDING if layer.out_dtype == FP32 else ONE_ROUNDING
        elif format.is_weight_only:
            build = self._with_fp8(packed.packed_linear_call, **sizes, dtype=self._dtype, **_packing(format))
            limit = ONE_ROUNDING
        else:
            by_token, by_channel = format.inputs == "token", format.weights == "channel"
            scales = [["none", "weight"], ["x", "rows"]][by_token][by_channel]
            sizes["scales"] = "block" if format.weights == "block" else scales
            build = self._with_fp8(gemm.scaled_linear_call, **sizes, codes=_codes(format), out=self._dtype)
            # Hopper's fp8 instructions keep only about 14 bits of a partial sum.
            limit = SEVERAL_ROUNDINGS if format.codes == "fp8" else ONE_ROUNDING
        size = _bytes(format, n * layer.k)
        return Case(layer.part, _label(format, n, layer.k), build, limit, weight_bytes=size)

    def _cache_write(self, layer: CacheWrite) -> Iterator[Case]:
        (queries, keys, size, v_size), shape = layer.heads, f"{layer.heads}{self._cache}"
        settings = self._kv_cache | {"tokens": self._tokens, "size": size, "v_size": v_size}
        if layer.rope is None:
            build = self._with_fp8(cache.write_cache_call, heads=keys, **settings)
            yield Case("cache", shape, build, SEVERAL_ROUNDINGS)
            return
        settings |= layer.rope._asdict() | {"table": FP32, "k_out": False}
        settings |= {} if layer.norm_eps is None else {"norm": "qk", "norm_eps": layer.norm_eps}
        shape += f", {layer.rope.width} turned" if layer.rope.width < size else ""
        build = self._with_fp8(rope.rope_and_cache_call, heads=(queries, keys), **settings)
        yield Case("RoPE, cache", shape, build, SEVERAL_ROUNDINGS)

    def _attention(self, layer: Attention) -> Iterator[Case]:
        heads, step, (*others, last) = layer.heads, self._step, self._step.lengths
        build = self._with_fp8(
            attention.paged_call,
            kv_lens=(*others, last + (layer.window if layer.window <= _LONGEST_WINDOW else 0)),
            q_lens=1 if step.name == "decode" else step.queries,
            max_query_len=max(step.queries),
            heads=(heads.query, heads.kv),
            size=heads.key_size,
            v_size=heads.value_size,
            q_std=attention.Q_STD / (layer.scale * heads.key_size**0.5),
            scale=layer.scale,
            causal=layer.causal,
            window=(layer.window - 1, -1),
            soft_cap=layer.soft_cap,
            sinks=layer.sinks,
            lse=False,
            **self._kv_cache,
        )
        features = {
            f"window {layer.window}": layer.window,
            f"cap {layer.soft_cap:g}": layer.soft_cap,
            "sinks": layer.sinks,
            "not causal": not layer.causal,
        }
        shape = ", ".join([f"{heads}{self._cache}", *(name for name, has in features.items() if has)])
        yield Case("attention", shape, build, SEVERAL_ROUNDINGS)

    def _mla_norms(self, layer: MlaNorms) -> Iterator[Case]:
        (query, latent), format = layer.widths, _fused(layer.reader)
        build = self._with_fp8(
            quant.norm_quantize_call,
            shape=(self._tokens, query),
            norm={"dtype": self._dtype, "eps": layer.eps},
            second=latent,
            sliced=True,
            **({"codes": None, "normed": True} if format == PLAIN else _scheme(format)),
        )
        yield Case("latent norms", f"{query} + {_label(format, latent)}", build)

    def _absorbed_shape(self, layer: Mla) -> str:
        return f"{layer.heads} x ({layer.rank} + {layer.rope}){self._cache}"

    def _mla_write(self, write: MlaWrite) -> Iterator[Case]:
        layer = write.sizes
        rows = self._paged | {"tokens": self._tokens, "size": (layer.rank, layer.rope), "joined": True}
        turn: dict[str, Any] = {"style": layer.style, "table": FP32}
        if self._step.name == "decode":
            build = self._with_fp8(mla.prepare_call, **rows, heads=layer.heads, turn=layer.style and turn)
            part = "RoPE, cache" if layer.style else "cache"
            yield Case(part, self._absorbed_shape(layer), build, limits={"cache": SEVERAL_ROUNDINGS})
            return
        if layer.style:  # It turns the end of each head.
            sizes: dict[str, Any] = {"heads": (layer.heads, 1), "size": layer.rope, "pad": layer.nope}
            build = partial(rope.rope_call, tokens=self._tokens, dtype=self._dtype, **sizes, **turn)
            yield Case("RoPE", f"{layer.heads}/1 x {layer.rope}", build)
        shape = f"{layer.rank} + {layer.rope}{self._cache}"
        yield Case("cache", shape, self._with_fp8(mla.write_mla_call, **rows), SEVERAL_ROUNDINGS)

    def _mla_up(self, up: MlaUp) -> Iterator[Case]:
        layer = up.sizes
        if self._step.name == "decode":
            for part, n, k in (("W_UK", layer.rank, layer.nope), ("W_UV", layer.value, layer.rank)):
                shape = layer.heads, self._tokens, n, k
                build = self._with_fp8(
                    gemm.batched_linear_call, shape=shape, dtype=self._dtype, x_order=(1, 0, 2)
                )
                yield Case(part, f"{layer.heads} x {n} x {k}, fp8", build, SEVERAL_ROUNDINGS)

    def _mla(self, layer: Mla) -> Iterator[Case]:
        """It is absorbed at decode, and has its keys formed at prefill."""
        step, size = self._step, layer.nope + layer.rope
        if step.name == "decode":
            build = self._with_fp8(
                mla.mla_call,
                kv_lens=step.lengths,
                heads=layer.heads,
                size=(layer.rank, layer.rope),
                q_std=attention.Q_STD * (size / (layer.rank + layer.rope)) ** 0.5,
                scale=size**-0.5,
                joined=True,
                lse=False,
                **self._paged,
            )
            yield Case("attention", self._absorbed_shape(layer), build, SEVERAL_ROUNDINGS)
            return
        build = partial(
            attention.varlen_call,
            q_lens=step.queries,
            kv_lens=step.lengths,
            max_query_len=max(step.queries),
            heads=(layer.heads, layer.heads),
            size=size,
            v_size=layer.value,
            dtype=self._dtype,
            causal=True,
        )
        shape = f"{layer.heads} x {size}/{layer.value}"
        yield Case("attention", shape, build, SEVERAL_ROUNDINGS, {"lse": ONE_ROUNDING})
        rows = self._tokens, layer.heads, layer.value
        build = self._with_fp8(attention.merge_call, shape=rows, dtype=self._dtype)
        yield Case("merge", f"{layer.heads} x {layer.value}", build)

    def _output_gate(self, layer: OutputGate) -> Iterator[Case]:
        build = partial(gate.output_gate_call, shape=(self._tokens, layer.width), dtype=self._dtype)
        yield Case("output gate", str(layer.width), build)

    def _outgrowing(self, top_k: int) -> dict[str, Any]:
        """Return a batch whose last sequence has more keys than are chosen."""
        *others, last = self._step.lengths
        return {"kv_lens": (*others, last + top_k), "q_lens": self._step.queries, "k": top_k, "page": _PAGE}

    def _indexer(self, layer: Indexer) -> Iterator[Case]:
        build = self._with_fp8(sparse.write_index_call, tokens=self._tokens, dtype=self._dtype, page=_PAGE)
        yield Case("index cache", str(INDEX_SIZE), build)
        build = self._with_fp8(sparse.select_keys_call, heads=layer.heads, **self._outgrowing(layer.top_k))
        yield Case("indexer", f"top {layer.top_k}, {layer.heads} x {INDEX_SIZE}", build)

    def _sparse_mla(self, layer: SparseMla) -> Iterator[Case]:
        sizes = layer.sizes
        size = sizes.rank, sizes.rope
        scaled = self._paged["fp8"] and size == (MAX_LATENT, MAX_ROPE) and self._dtype == BF16
        if scaled:
            build = self._with_fp8(sparse.write_scaled_call, tokens=self._tokens, page=_PAGE)
            yield Case("cache", f"{sizes.rank} + {sizes.rope}, scaled", build)
        options: dict[str, Any] = {"heads": sizes.heads, "size": size, "dtype": self._dtype, "scaled": scaled}
        build = self._with_fp8(sparse.sparse_mla_call, **options, **self._outgrowing(layer.top_k), lse=False)
        shape = (
            f"top {layer.top_k}, {sizes.heads} x ({sizes.rank} + {sizes.rope})" + ", scaled cache" * scaled
        )
        yield Case("attention", shape, build, SEVERAL_ROUNDINGS)

    def _delta(self, layer: Delta) -> Iterator[Case]:
        heads, size = (layer.key_heads, layer.value_heads), (layer.key_size, layer.value_size)
        options: dict[str, Any] = {"gates": layer.gates, "norm": layer.function, "dtype": self._dtype}
        build = partial(delta.delta_call, lens=self._step.queries, heads=heads, size=size, **options)
        case = Case("delta rule", str(Heads(*heads, *size)), build)
        # A whole row of the output may cancel, so only the judge, which knows its terms, can bound it.
        in_chunks = case._replace(limit=_CHUNK_ROUNDINGS, limits={"out": math.inf})
        yield case if self._step.name == "decode" else in_chunks

    def _routing(self, layer: Routing) -> Iterator[Case]:
        sizes: dict[str, Any] = {"tokens": self._tokens, "experts": layer.experts, "top_k": layer.top_k}
        bias = FP32 if layer.biased else None
        build = partial(routing.route_call, **sizes, dtype=FP32, bias=bias, **layer.rule)
        yield Case("routing", f"top {layer.top_k} of {layer.experts}", build, NO_ROUNDING)

    def _moe(self, layer: Experts) -> Iterator[Case]:
        """Draw the experts that fit half of a GPU's free memory, or the CPU reference's time."""
        format, sizes = layer.format, layer.sizes
        weights = 3 * sizes.hidden * sizes.inner
        if self._device.type == "cpu":
            affordable = _CPU_WEIGHTS // weights
        else:
            affordable = int(free_memory(self._device) / 2 / _bytes(format, weights))
        experts = min(sizes.experts, max(affordable, sizes.top_k))
        builder: Callable[..., Call] = packed.packed_moe_call
        settings = _packing(format) | {"size": (sizes.hidden, sizes.inner)}
        if not format.is_weight_only:
            builder, is_static = moe.moe_call, format.inputs == "static"
            settings = {
                "size": (sizes.hidden, sizes.inner + -sizes.inner % format.granule),  # As the loader pads it
                "scheme": "tensor" if is_static else format.inputs or "none",
                "codes": _codes(format),
                "row_scales": format.weights == "channel",
                "static": "xh" if is_static else "",
            }
        build = self._with_fp8(
            builder,
            tokens=self._tokens,
            experts=experts,
            top_k=sizes.top_k,
            dtype=self._dtype,
            **settings,
            gated=layer.gated,
            bias=self._dtype if layer.biased else None,
            weight_first=layer.weight_first,
            **layer.activation,
        )
        noise = ONE_ROUNDING if format.inputs is None else _ROW_NOISE
        note = f"The {format} expert layer ran with {experts} of its {sizes.experts} experts."
        yield Case(
            *("experts", _label(format, experts, sizes.hidden, sizes.inner), build, 4 * noise),
            row_limit=noise,
            weight_bytes=_bytes(format, experts * weights),
            note=note if experts < sizes.experts else "",
        )
