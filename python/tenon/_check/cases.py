"""Lists the operator calls that a model makes in a step."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from tenon._check import attention, dense, experts, latent
from tenon._check.formats import PLAIN, Format
from tenon._check.judge import Error
from tenon._check.model import Grouped, Latent, Mixture, Model
from tenon._check.probe import Step
from tenon._limits import BLOCK

_LONGEST_WINDOW = 32768  # A sequence is made to outgrow a sliding window up to this size.
_MLP_NAMES = {"mixtral": "block_sparse_moe", "kimi_linear": "block_sparse_moe", "llama4_text": "feed_forward"}


class Case(NamedTuple):
    """One call. `check` takes a `Probe`, and `note` says how it falls short of the model's own."""

    part: str
    shape: str
    check: partial[Iterator[Error]]
    note: str = ""


def steps(device: torch.device) -> list[Step]:
    """Return a decode step, and a prefill of a new sequence beside one that continues."""
    new, continued = (97, 31) if device.type == "cpu" else (777, 247)
    return [
        Step("decode", (1,) * 8, (1, 17, 64, 65, 300, 511, 1000, 2048)),
        Step("prefill", (new, continued), (new, continued + 200)),
    ]


def list_cases(model: Model, step: Step, device: torch.device) -> list[Case]:
    """Return the calls in the model's order, each once. Raise ValueError if Tenon cannot run a layer."""
    cases: dict[tuple[str, str, Any], Case] = {}
    for case in _Walk(model, step, device).cases():
        cases.setdefault((case.shape, repr(case.check.keywords), case.check.func), case)
    return list(cases.values())


def _label(format: Format, *sizes: int) -> str:
    return " x ".join(map(str, sizes)) + ("" if format == PLAIN else f", {format}")


def _fused(format: Format) -> Format:
    """Return what the operator before a layer writes. A whole tensor's scale is known only afterwards."""
    return PLAIN if format.inputs == "tensor" else format


class _Walk:
    def __init__(self, model: Model, step: Step, device: torch.device) -> None:
        self._model, self._step, self._device = model, step, device
        self._tokens, self._fp8_cache = step.tokens, model.quantization.fp8_cache
        self._cache = ", fp8 cache" if self._fp8_cache else ""

    def cases(self) -> Iterator[Case]:
        model = self._model
        yield self._norm("first norm", model.hidden)
        if isinstance(model.attention, Grouped):
            yield from self._grouped(model.attention)
        else:
            yield from self._latent(model.attention)
        name = "feed_forward" if model.kind == "llama4_text" else "mlp"
        for format in self._formats(f"{name}.gate_proj", model.dense_layers):
            yield self._add_norm(format)
        yield from self._mlp("", name, model.dense_layers, model.inner)
        yield self._add_norm(PLAIN)
        if model.mixture:
            yield from self._mixture(model.mixture, _MLP_NAMES.get(model.kind, "mlp"))
        if self._step.name == "decode":  # A prefill too needs logits only for each sequence's last token.
            yield self._product("lm_head", model.vocabulary, model.hidden)

    def _formats(self, module: str, layers: list[int] | None = None) -> list[Format]:
        formats = self._model.formats(module, layers)
        if any(format.codes == "mxfp4" for format in formats):
            raise ValueError(
                f"quantization_config puts {module} in MXFP4, expected that only for routed experts"
            )
        return formats

    def _expect_whole_blocks(self, part: str, size: int, format: Format) -> None:
        if size % format.granule and self._model.tp > 1:
            raise ValueError(
                f"--tp {self._model.tp} leaves each rank {size} columns of {part}, "
                f"expected a multiple of {format.granule} for {format}"
            )

    def _norm(self, part: str, width: int) -> Case:
        check = partial(dense.norm, tokens=self._tokens, width=width, eps=self._model.eps)
        return Case(part, _label(PLAIN, width), check)

    def _add_norm(self, reader: Format) -> Case:
        width, format = self._model.hidden, _fused(reader)
        check = partial(dense.add_norm, tokens=self._tokens, width=width, eps=self._model.eps, format=format)
        return Case("norm", _label(format, width), check)

    def _product(self, part: str, n: int, k: int, format: Format = PLAIN, biased: bool = False) -> Case:
        sizes: dict[str, Any] = {"m": self._tokens, "n": n, "k": k, "biased": biased}
        if format == PLAIN:
            return Case(part, _label(format, n, k), partial(dense.linear, **sizes))
        return Case(part, _label(format, n, k), partial(dense.scaled_linear, **sizes, format=format))

    def _linear(
        self, part: str, widths: list[int], k: int, format: Format, biased: bool = False, fused: bool = True
    ) -> Iterator[Case]:
        """Layers with one input. If `fused`, the operator before them quantises it where it can."""
        if format != PLAIN and not (fused and _fused(format) == format):
            check = partial(dense.quantize, tokens=self._tokens, width=k, format=format)
            yield Case(part, _label(format, k), check)
        n = 0
        for index, width in enumerate(widths, 1):
            n += width
            if index == len(widths) or (format.weights == "block" and width % BLOCK):
                yield self._product(part, n, k, format, biased)
                n = 0

    def _output(self, k: int, biased: bool) -> Iterator[Case]:
        for format in self._formats("self_attn.o_proj"):
            self._expect_whole_blocks("o_proj", k, format)
            yield from self._linear("o", [self._model.hidden], k, format, biased, fused=False)

    def _grouped(self, layer: Grouped) -> Iterator[Case]:
        model, fp8 = self._model, self._fp8_cache
        widths = [heads * layer.size for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        for format in self._formats("self_attn.q_proj"):
            yield self._add_norm(format)
            yield from self._linear("qkv", widths, model.hidden, format, layer.qkv_bias)
        shape = f"{layer.heads}/{layer.kv_heads} x {layer.size}{self._cache}"
        writer: dict[str, Any] = {"tokens": self._tokens, "layer": layer, "fp8": fp8}
        yield Case("RoPE, cache", shape, partial(attention.rope_and_cache, **writer, eps=model.eps))
        if layer.has_unrotated_layers:
            yield Case("cache", shape, partial(attention.write_cache, **writer))
        for window in layer.windows:
            *others, last = self._step.lengths
            step = self._step._replace(lengths=(*others, last + (window if window <= _LONGEST_WINDOW else 0)))
            check = partial(attention.paged_attention, step=step, layer=layer, window=window, fp8=fp8)
            yield Case("attention", shape + (f", window {window}" if window else ""), check)
        yield from self._output(widths[0], layer.out_bias)

    def _latent(self, layer: Latent) -> Iterator[Case]:
        model, queries = self._model, layer.heads * (layer.nope + layer.rope)
        for format in self._formats("self_attn.kv_a_proj_with_mqa"):
            yield self._add_norm(format)
            widths = [layer.q_rank or queries, layer.rank + layer.rope]
            yield from self._linear(
                "q_a, kv_a" if layer.q_rank else "q, kv_a", widths, model.hidden, format, layer.bias
            )
        if not layer.q_rank:
            yield self._norm("latent norm", layer.rank)
        for format in self._formats("self_attn.q_b_proj") if layer.q_rank else ():
            widths, fused = [layer.q_rank, layer.rank, layer.rope], _fused(format)
            check = partial(dense.two_norms, tokens=self._tokens, widths=widths, eps=model.eps, format=fused)
            yield Case("latent norms", f"{layer.q_rank} + {_label(fused, layer.rank)}", check)
            yield from self._linear("q_b", [queries], layer.q_rank, format)
        yield from (self._absorbed if self._step.name == "decode" else self._expanded)(layer)
        for format in self._formats("self_attn.g_proj") if layer.gated else ():
            yield from self._linear("output gate", [layer.heads * layer.value], model.hidden, format)
        yield from self._output(layer.heads * layer.value, layer.bias)

    def _absorbed(self, layer: Latent) -> Iterator[Case]:
        shape, fp8 = f"{layer.heads} x ({layer.rank} + {layer.rope}){self._cache}", self._fp8_cache
        yield Case(
            "RoPE, cache" if layer.style else "cache",
            shape,
            partial(latent.prepare, tokens=self._tokens, layer=layer, fp8=fp8),
        )
        yield Case("attention", shape, partial(latent.absorbed, step=self._step, layer=layer, fp8=fp8))
        if any(format.codes == "fp8" for format in self._formats("self_attn.kv_b_proj")):
            for part, n, k in (("W_UK", layer.rank, layer.nope), ("W_UV", layer.value, layer.rank)):
                check = partial(latent.by_head, tokens=self._tokens, heads=layer.heads, n=n, k=k)
                yield Case(part, f"{layer.heads} x {n} x {k}, fp8", check)

    def _expanded(self, layer: Latent) -> Iterator[Case]:
        rows: dict[str, Any] = {"tokens": self._tokens, "layer": layer}
        if layer.style:
            yield Case(
                "RoPE", f"{layer.heads}/1 x {layer.rope}", partial(latent.rope, **rows, style=layer.style)
            )
        shape = f"{layer.rank} + {layer.rope}{self._cache}"
        yield Case("cache", shape, partial(latent.write_cache, **rows, fp8=self._fp8_cache))
        # vLLM keeps this layer's codes, and `tenon.transformers.load` widens them.
        for format in (PLAIN, *self._formats("self_attn.kv_b_proj")):
            widths = [layer.heads * (layer.nope + layer.value)]
            yield from self._linear("kv_b", widths, layer.rank, format, fused=False)
        shape = f"{layer.heads} x {layer.nope + layer.rope}/{layer.value}"
        yield Case("attention", shape, partial(latent.expanded, step=self._step, layer=layer))
        yield Case("merge", f"{layer.heads} x {layer.value}", partial(latent.merge, **rows))

    def _mlp(self, role: str, module: str, layers: list[int], inner: int) -> Iterator[Case]:
        model = self._model
        for format in self._formats(f"{module}.gate_proj", layers):
            yield from self._linear(
                f"{role}gate, up", [inner] * 2, model.hidden, format, model.mlp_bias, not role
            )
        for format in self._formats(f"{module}.down_proj", layers):
            self._expect_whole_blocks(f"{module}.down_proj", inner, format)
            fused = _fused(format)
            check = partial(
                dense.activation, tokens=self._tokens, inner=inner, options=model.activation, format=fused
            )
            yield Case(role + model.activation["activation"], _label(fused, inner), check)
            yield from self._linear(f"{role}down", [model.hidden], inner, format, model.mlp_bias)

    def _mixture(self, layer: Mixture, module: str) -> Iterator[Case]:
        model, tokens = self._model, self._tokens
        logits = partial(dense.linear, m=tokens, n=layer.experts, k=model.hidden, out_dtype=torch.float32)
        yield Case("router", _label(PLAIN, layer.experts, model.hidden), logits)
        yield Case(
            "routing",
            f"top {layer.top_k} of {layer.experts}",
            partial(experts.route, tokens=tokens, layer=layer),
        )
        if layer.width != model.hidden:
            yield self._product("into experts", layer.width, model.hidden)
        matrix = "w1" if module == "block_sparse_moe" else "gate_proj"
        for format in model.formats(f"{module}.experts.0.{matrix}", layer.layers):
            self._expect_whole_blocks("an expert", layer.inner, format)
            drawn = layer._replace(experts=experts.affordable_experts(layer, format, self._device))
            note = f"The {format} expert layer ran with {drawn.experts} of its {layer.experts} experts."
            check = partial(
                experts.moe, tokens=tokens, layer=drawn, activation=model.activation, format=format
            )
            shape = _label(format, drawn.experts, layer.width, layer.inner)
            yield Case("experts", shape, check, note if drawn != layer else "")
        if layer.normed:
            yield self._norm("experts' norm", layer.width)
        if layer.width != model.hidden:
            yield self._product("out of experts", model.hidden, layer.width)
        if layer.shared_inner:
            shared = "shared_expert" if model.kind == "llama4_text" else "shared_experts"
            yield from self._mlp("shared ", f"{module}.{shared}", layer.layers, layer.shared_inner)
