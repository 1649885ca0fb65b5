"""Turns a model's operations into the operator calls of a step."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from tenon._check import attention, dense, experts, latent
from tenon._check.judge import Error
from tenon._check.layers import (
    Activation,
    Attention,
    CacheWrite,
    Gemm,
    Heads,
    Mla,
    MlaNorms,
    MlaUp,
    MlaWrite,
    Model,
    Moe,
    Norm,
    Operation,
    Routing,
)
from tenon._check.probe import Step
from tenon._checkpoint.formats import FP8_CACHE, PLAIN, Format
from tenon._limits import BLOCK

_LONGEST_WINDOW = 32768  # A sequence is made to outgrow a sliding window up to this size.


class Case(NamedTuple):
    """One call. `check` takes a `Probe`, and `note` says how it falls short of the model's own.

    `layers` has the indices of the model's layers that make the call.
    """

    part: str
    shape: str
    check: partial[Iterator[Error]]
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
    calls = _Calls(step, device, model.cache == FP8_CACHE)
    by_operation: dict[str, list[Case]] = {}
    cases: dict[tuple[str, Any], Case] = {}
    for index, layer in enumerate(model.layers):
        for operation in layer.operations:
            if (text := repr(operation)) not in by_operation:
                by_operation[text] = list(calls.of(operation))
            for case in by_operation[text]:
                first = cases.setdefault(key := (repr(case.check.keywords), case.check.func), case)
                cases[key] = first._replace(layers=(*first.layers, index))
    return list(cases.values())


def _label(format: Format, *sizes: int) -> str:
    return " x ".join(map(str, sizes)) + ("" if format == PLAIN else f", {format}")


def _fused(format: Format) -> Format:
    """Return what the operator before a layer writes. A whole tensor's scale is known only afterwards."""
    return PLAIN if format.inputs == "tensor" or format.cap else format


class _Calls:
    def __init__(self, step: Step, device: torch.device, fp8_cache: bool) -> None:
        self._step, self._device, self._tokens, self._fp8 = step, device, step.tokens, fp8_cache
        self._cache = ", fp8 cache" if fp8_cache else ""

    def of(self, operation: Operation) -> Iterator[Case]:
        makers: dict[type, Any] = {
            Norm: self._norm,
            MlaNorms: self._mla_norms,
            Gemm: self._products,
            Activation: self._gate,
            CacheWrite: self._cache_write,
            Attention: self._grouped,
            MlaWrite: self._mla_write,
            Mla: self._mla,
            MlaUp: self._mla_up,
            Routing: self._routing,
            Moe: self._experts,
        }
        yield from makers[type(operation)](operation)

    def _norm(self, layer: Norm) -> Iterator[Case]:
        layer = layer._replace(reader=_fused(layer.reader))
        check = partial(dense.layer_norm if layer.centred else dense.norm, tokens=self._tokens, layer=layer)
        sizes = (layer.width,) if layer.rows == 1 else (layer.rows, layer.width)
        yield Case("add, norm" if layer.adds_residual else "norm", _label(layer.reader, *sizes), check)

    def _mla_norms(self, layer: MlaNorms) -> Iterator[Case]:
        widths, format = list(layer.widths), _fused(layer.reader)
        check = partial(dense.two_norms, tokens=self._tokens, widths=widths, eps=layer.eps, format=format)
        yield Case("latent norms", f"{widths[0]} + {_label(format, widths[1])}", check)

    def _products(self, layer: Gemm) -> Iterator[Case]:
        if layer.only_in not in (None, self._step.name):
            return
        part, k, format = layer.part, layer.k, layer.format
        if format != PLAIN and not (layer.comes_quantized and _fused(format) == format):
            yield Case(
                part, _label(format, k), partial(dense.quantize, tokens=self._tokens, width=k, format=format)
            )
        n = 0
        for index, width in enumerate(layer.widths, 1):
            n += width
            if index == len(layer.widths) or (format.weights == "block" and width % BLOCK):
                sizes: dict[str, Any] = {"m": self._tokens, "n": n, "k": k, "biased": layer.biased}
                if format == PLAIN:
                    yield Case(
                        part, _label(format, n, k), partial(dense.linear, **sizes, out_dtype=layer.out_dtype)
                    )
                else:
                    yield Case(
                        part, _label(format, n, k), partial(dense.scaled_linear, **sizes, format=format)
                    )
                n = 0

    def _gate(self, layer: Activation) -> Iterator[Case]:
        format, options = _fused(layer.reader), layer.options
        check = partial(
            dense.activation, tokens=self._tokens, inner=layer.inner, options=options, format=format
        )
        yield Case(options["activation"], _label(format, layer.inner), check)

    def _heads(self, heads: Heads) -> str:
        values = "" if heads.value_size == heads.size else f"/{heads.value_size}"
        return f"{heads.queries}/{heads.keys} x {heads.size}{values}{self._cache}"

    def _cache_write(self, layer: CacheWrite) -> Iterator[Case]:
        shape, write = (
            self._heads(layer.heads),
            attention.rope_and_cache if layer.rope else attention.write_cache,
        )
        shape += f", {layer.rope.width} turned" if layer.rope and layer.rope.width < layer.heads.size else ""
        check = partial(write, tokens=self._tokens, layer=layer, fp8=self._fp8)
        yield Case("RoPE, cache" if layer.rope else "cache", shape, check)

    def _grouped(self, layer: Attention) -> Iterator[Case]:
        *others, last = self._step.lengths
        longer = last + (layer.window if layer.window <= _LONGEST_WINDOW else 0)
        step = self._step._replace(lengths=(*others, longer))
        features = {
            f"window {layer.window}": layer.window,
            f"cap {layer.soft_cap:g}": layer.soft_cap,
            "sinks": layer.sinks,
            "not causal": not layer.causal,
        }
        shape = ", ".join([self._heads(layer.heads), *(name for name, has in features.items() if has)])
        yield Case(
            "attention", shape, partial(attention.paged_attention, step=step, layer=layer, fp8=self._fp8)
        )

    def _absorbed_shape(self, layer: Mla) -> str:
        return f"{layer.heads} x ({layer.rank} + {layer.rope}){self._cache}"

    def _mla_write(self, write: MlaWrite) -> Iterator[Case]:
        layer = write.sizes
        rows: dict[str, Any] = {"tokens": self._tokens, "layer": layer}
        if self._step.name == "decode":
            part = "RoPE, cache" if layer.style else "cache"
            yield Case(part, self._absorbed_shape(layer), partial(latent.prepare, **rows, fp8=self._fp8))
            return
        if layer.style:
            yield Case(
                "RoPE", f"{layer.heads}/1 x {layer.rope}", partial(latent.rope, **rows, style=layer.style)
            )
        shape = f"{layer.rank} + {layer.rope}{self._cache}"
        yield Case("cache", shape, partial(latent.write_cache, **rows, fp8=self._fp8))

    def _mla(self, layer: Mla) -> Iterator[Case]:
        if self._step.name == "decode":
            check = partial(latent.absorbed, step=self._step, layer=layer, fp8=self._fp8)
            yield Case("attention", self._absorbed_shape(layer), check)
            return
        shape = f"{layer.heads} x {layer.nope + layer.rope}/{layer.value}"
        yield Case("attention", shape, partial(latent.expanded, step=self._step, layer=layer))
        yield Case(
            "merge", f"{layer.heads} x {layer.value}", partial(latent.merge, tokens=self._tokens, layer=layer)
        )

    def _mla_up(self, up: MlaUp) -> Iterator[Case]:
        layer = up.sizes
        if self._step.name == "decode":
            for part, n, k in (("W_UK", layer.rank, layer.nope), ("W_UV", layer.value, layer.rank)):
                check = partial(latent.by_head, tokens=self._tokens, heads=layer.heads, n=n, k=k)
                yield Case(part, f"{layer.heads} x {n} x {k}, fp8", check)

    def _routing(self, layer: Routing) -> Iterator[Case]:
        check = partial(experts.route, tokens=self._tokens, layer=layer)
        yield Case("routing", f"top {layer.top_k} of {layer.experts}", check)

    def _experts(self, layer: Moe) -> Iterator[Case]:
        drawn = layer._replace(experts=experts.affordable_experts(layer, self._device))
        note = f"The {layer.format} expert layer ran with {drawn.experts} of its {layer.experts} experts."
        shape = _label(layer.format, drawn.experts, layer.width, layer.inner)
        check = partial(experts.moe, tokens=self._tokens, layer=drawn)
        yield Case("experts", shape, check, note if drawn != layer else "")
