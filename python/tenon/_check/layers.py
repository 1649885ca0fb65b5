"""A model as the operators see it: layers, each with the operations of one tensor-parallel rank."""

from typing import Any, Literal, NamedTuple

import torch

from tenon._checkpoint.formats import PLAIN, Format
from tenon._testing.models import Heads, Moe
from tenon.ops.gate import GateFunction

Style = Literal["neox", "gptj"]
StepName = Literal["decode", "prefill"]


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if `centred`, of `rows` rows a token. It quantises for a `reader`'s format."""

    width: int
    eps: float
    centred: bool = False
    weight_offset: float = 0.0
    rows: int = 1
    adds_residual: bool = False
    reader: Format = PLAIN


class AttentionResidual(NamedTuple):
    """Mixes the residual with `banked` earlier ones. It may add to it first, bank it, and norm the mix."""

    width: int
    eps: float
    banked: int
    adds: bool
    keeps: bool = False
    normed: bool = True


class MlaNorms(NamedTuple):
    """The norms of latent attention's query and latent, in one launch."""

    widths: tuple[int, int]
    eps: float
    reader: Format


class Gemm(NamedTuple):
    """Linear layers with one input, which `comes_quantized` if the operator before them can do that."""

    part: str
    widths: tuple[int, ...]
    k: int
    format: Format = PLAIN
    biased: bool = False
    comes_quantized: bool = False
    out_dtype: torch.dtype | None = None
    only_in: StepName | None = None


class Activation(NamedTuple):
    """A gated activation. `options` are the operator's. It can be the epilogue of a plain `product`."""

    inner: int
    options: dict[str, Any]
    reader: Format = PLAIN
    product: Gemm | None = None


class Rope(NamedTuple):
    """It turns the first `width` elements of a head, or the last if `tail`."""

    style: Style
    width: int
    tail: bool = False


class CacheWrite(NamedTuple):
    """With a `norm_eps`, the same launch first norms each q and k head."""

    heads: Heads
    rope: Rope | None
    norm_eps: float | None = None


class Attention(NamedTuple):
    """Grouped-query attention. A `window` counts the query's own token, and 0 is none."""

    heads: Heads
    scale: float
    causal: bool = True
    window: int = 0
    soft_cap: float = 0.0
    sinks: bool = False


class Mla(NamedTuple):
    """The sizes of multi-head latent attention. `style` is None without RoPE."""

    heads: int
    rank: int
    nope: int
    rope: int
    value: int
    style: Style | None


class MlaWrite(NamedTuple):
    sizes: Mla


class MlaUp(NamedTuple):
    """W_UK and W_UV in fp8, as decode applies them."""

    sizes: Mla


class OutputGate(NamedTuple):
    """A sigmoid gate on attention's output."""

    width: int


class SparseMla(NamedTuple):
    """Latent attention over `top_k` keys for each token. An fp8 cache is the scaled one."""

    sizes: Mla
    top_k: int


class Indexer(NamedTuple):
    """Caches its keys, and chooses `top_k` of them for each token."""

    heads: int
    top_k: int


class Delta(NamedTuple):
    """The gated delta rule with its convolution and gated norm. `gates` is as in `delta_call`."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    gates: str
    function: GateFunction


class Routing(NamedTuple):
    """`rule` holds the options of `route`."""

    experts: int
    top_k: int
    rule: dict[str, Any]
    biased: bool


class Experts(NamedTuple):
    sizes: Moe
    activation: dict[str, Any]
    format: Format = PLAIN
    gated: bool = True
    biased: bool = False
    weight_first: bool = False


Operation = (Norm | MlaNorms | Gemm | Activation | CacheWrite | Attention | Mla | MlaWrite | MlaUp) | (
    AttentionResidual | OutputGate | SparseMla | Indexer | Delta | Routing | Experts
)


class Layer(NamedTuple):
    """One of a model's layers, or a part of one. Either it has operations, or `gap` says why not."""

    name: str
    kind: str
    weights: int = 0
    operations: tuple[Operation, ...] = ()
    gap: str = ""
    lacking: Format | None = None  # The gap is that Tenon has no kernel for this.


class Model(NamedTuple):
    """`source` names the class that was built."""

    kind: str
    source: str
    dtype: torch.dtype
    cache: Format
    layers: list[Layer]


def in_lacking_format(name: str, kind: str, weights: int, format: Format) -> Layer:
    return Layer(name, kind, weights, gap=f"Tenon has no kernel for {format}", lacking=format)
