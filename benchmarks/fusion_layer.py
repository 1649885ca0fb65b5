"""One Qwen3 decoder layer, written with the unfused operators and compiled without and with the fusion pass.

The linear layers are fp8, and the step decodes one token for each of 8 sequences. A GPU gets Qwen3-8B's
dimensions and the CPU small ones. Exits with 1 unless every pattern fuses, launches fall and results agree.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from measure import Args, Verdicts, main, show_census, token_errors, verdict
from torch import Tensor

import tenon
from tenon._testing.models import QWEN3_8B, Heads, Model
from tenon.bench.draw import fp8_type
from tenon.bench.targets.attention import PAGE
from tenon.bench.timing import measure
from tenon.fusion import FusionPass

TOKENS = 8
CENSUS_STEPS = 20
EXPECTED = {"rope_cache": 1, "head_norm_rope": 2, "norm_quantize": 2, "add_norm": 2, "activation_quantize": 1}

# A fused quantiser skips a rounding to bf16, so some fp8 codes move to their neighbours. That may change a
# result by as much as fp8 itself does, so the two layers are judged by their error from an unquantised one.
MOST_ERROR_RATIO = 1.25

SMALL = Model("small", 512, Heads(8, 2, 64, 64), 1024)


class Step(NamedTuple):
    """The inputs of a decode step. `x` is the output of the layer before, not yet added to `residual`."""

    x: Tensor
    residual: Tensor
    kv: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    lengths: Tensor

    def cache(self) -> tenon.KvCache:
        k, v = self.kv.chunk(2, -1)
        return tenon.KvCache(k, v, "hnd")


Layer = Callable[[Step], tuple[Tensor, Tensor]]


def fp8_linear(x: Tensor, weight: tenon.Quantized) -> Tensor:
    return tenon.scaled_linear(tenon.quantize(x, tenon.Scheme(weight.codes.dtype)), weight)


def unquantised_linear(x: Tensor, weight: tenon.Quantized) -> Tensor:
    """Leaves the input in bf16, as a yardstick."""
    codes, scales = weight
    return (x.float() @ (codes.float() * scales).T).to(x.dtype)


class Qwen3Layer(torch.nn.Module):
    def __init__(self, sizes: Model, context: int, fp8: torch.dtype) -> None:
        super().__init__()
        self.head_size = size = sizes.heads.key_size
        self.widths = [heads * size for heads in (sizes.heads.query, sizes.heads.kv, sizes.heads.kv)]
        self.qkv, self.o, self.gate_up, self.down = (
            tenon.quantize(torch.randn(n, k, dtype=torch.bfloat16) * k**-0.5, tenon.Scheme(fp8))
            for n, k in sizes.weights().values()
        )
        self.input_norm, self.mlp_norm, self.q_norm, self.k_norm = (
            torch.empty(width, dtype=torch.bfloat16).uniform_(0.75, 1.25)
            for width in (sizes.hidden, sizes.hidden, size, size)
        )
        frequencies = 1e6 ** -(torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(context), frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, step: Step, linear: Callable[..., Tensor] = fp8_linear) -> tuple[Tensor, Tensor]:
        residual = step.x + step.residual
        qkv = linear(tenon.rms_norm(residual, self.input_norm), self.qkv)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in qkv.split(self.widths, -1))
        q, k = tenon.rms_norm(q, self.q_norm), tenon.rms_norm(k, self.k_norm)
        q, k = tenon.rope(q, k, tenon.Rotation(step.positions, self.cos, self.sin))
        cache = step.cache()
        tenon.write_cache(k, v, cache, step.slots)
        attended = tenon.paged_attention(q, cache, step.block_table, step.lengths)

        residual = linear(attended.flatten(1), self.o) + residual
        gate_up = linear(tenon.rms_norm(residual, self.mlp_norm), self.gate_up)
        return linear(tenon.gated_activation(gate_up), self.down), residual


def fused_by_hand(layer: Qwen3Layer, step: Step) -> tuple[Tensor, Tensor]:
    """What the pass should make of the layer, bit for bit."""
    scheme, residual = tenon.Scheme(layer.qkv.codes.dtype), step.residual.clone()
    add_norm = partial(tenon.rms_norm_quantize, scheme=scheme, residual=residual, residual_out=residual)
    qkv = tenon.scaled_linear(add_norm(step.x, layer.input_norm), layer.qkv)
    cache = step.cache()
    q = tenon.rope_and_cache(
        *(part.unflatten(-1, (-1, layer.head_size)) for part in qkv.split(layer.widths, -1)),
        *(tenon.Rotation(step.positions, layer.cos, layer.sin), cache, step.slots),
        q_norm_weight=layer.q_norm,
        k_norm_weight=layer.k_norm,
    )
    attended = tenon.paged_attention(q, cache, step.block_table, step.lengths)
    normed = add_norm(fp8_linear(attended.flatten(1), layer.o), layer.mlp_norm)
    gate_up = tenon.scaled_linear(normed, layer.gate_up)
    return tenon.scaled_linear(tenon.gated_activation_quantize(gate_up, scheme), layer.down), residual


def random_step(sizes: Model, context: int) -> Step:
    pages = context // PAGE
    x, residual = (torch.randn(TOKENS, sizes.hidden, dtype=torch.bfloat16) for _ in range(2))
    kv = torch.randn(TOKENS * pages, sizes.heads.kv, PAGE, 2 * sizes.heads.key_size, dtype=torch.bfloat16)
    block_table = torch.randperm(TOKENS * pages).view(TOKENS, pages)
    positions = context - 1 - torch.arange(TOKENS)
    slots = block_table[:, -1] * PAGE + positions % PAGE
    return Step(x, residual, kv, positions, slots, block_table.int(), positions.int() + 1)


def results(layer: Layer, step: Step) -> tuple[dict[str, Tensor], bool]:
    """Run on a copy of the cache. Return a row for each token, and whether all other slots are unchanged."""
    kv = step.kv.clone()
    output, residual = layer(step._replace(kv=kv))
    written = step.slots // PAGE, slice(None), step.slots % PAGE
    rows = {"output": output, "residual": residual, "cache": kv[written].flatten(1)}
    kv[written] = step.kv[written]
    return {name: tensor.float() for name, tensor in rows.items()}, torch.equal(kv, step.kv)


def compare(layer: Qwen3Layer, compiled: dict[str, Layer], step: Step) -> Verdicts:
    unfused, _ = results(compiled["unfused"], step)
    fused, unchanged = results(compiled["fused"], step)
    yield verdict("slots that the step does not own are unchanged", unchanged)
    by_hand, _ = results(partial(fused_by_hand, layer), step)
    identical = all(torch.equal(fused[name], by_hand[name]) for name in fused)
    yield verdict("the fused layer has the bits of the fused operators called by hand", identical)
    exact, _ = results(partial(layer, linear=unquantised_linear), step)
    for name, truth in exact.items():
        after, before = (float(token_errors(rows[name], truth).max()) for rows in (fused, unfused))
        finding = f"{name:9} error from unquantised activations: unfused {before:.2e}, fused {after:.2e}"
        yield verdict(finding, after <= MOST_ERROR_RATIO * before)


def decode(args: Args) -> Verdicts:
    device = torch.device(args.device)
    on_gpu = device.type != "cpu"
    sizes, context = (QWEN3_8B, 1024) if on_gpu else (SMALL, 64)
    fp8 = fp8_type(device)
    torch.manual_seed(0)
    with device:
        layer, step = Qwen3Layer(sizes, context, fp8), random_step(sizes, context)
    fusion = FusionPass()
    options = {"fx_graph_cache": False, "compile_threads": 1}  # The pass counts only graphs that it sees.
    compiled = {
        name: torch.compile(layer, fullgraph=True, dynamic=False, options=options | extra)
        for name, extra in (("unfused", {}), ("fused", {"post_grad_custom_post_pass": fusion}))
    }
    yield from compare(layer, compiled, step)
    yield verdict(f"fused: {dict(fusion.counts)}", fusion.counts == EXPECTED)

    launches = {}
    for name, function in compiled.items():
        title = f"\n{name}{'' if on_gpu else ' (only kernels of Tenon)'}"
        census = show_census(title, partial(function, step), CENSUS_STEPS, step.x.device)
        launches[name], seconds = (sum(each) / CENSUS_STEPS for each in zip(*census.values(), strict=True))
        print(f"{name}: {launches[name]:g} launches and {seconds * 1e6:.1f} µs of kernels a step")
    yield verdict("launches fall", launches["fused"] < launches["unfused"])

    if on_gpu:
        replays = measure({name: [partial(function, step)] for name, function in compiled.items()}, device)
        times = ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in replays.items())
        print(f"\nCUDA graph replay: {times} ({replays['unfused'] / replays['fused']:.2f}x)")


if __name__ == "__main__":
    main(__doc__, [decode], device="cuda" if torch.cuda.is_available() else "cpu")
