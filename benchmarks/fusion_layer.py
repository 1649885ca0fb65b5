"""One Qwen3 decoder layer, written with the unfused operators and compiled without and with the fusion pass.

The linear layers are fp8, and the step decodes one token for each of 8 sequences. A GPU gets Qwen3-8B's
dimensions and the CPU small ones. Exits with 1 unless every pattern fuses, launches fall and results agree.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import tenon
from tenon._testing.models import QWEN3_8B, Heads, Model
from tenon.bench.draw import fp8_type
from tenon.bench.targets.attention import PAGE
from tenon.bench.timing import measure
from tenon.cli.census import Census, census_table, take_census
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


class Fp8Linear(torch.nn.Module):
    """Quantises each token of its input. With `quantises` off it leaves the input in bf16, as a yardstick."""

    def __init__(self, n: int, k: int, fp8: torch.dtype) -> None:
        super().__init__()
        self.quantises = True
        weight = torch.randn(n, k, dtype=torch.bfloat16) * k**-0.5
        self.codes, self.scales = tenon.quantize(weight, tenon.Scheme(fp8))

    def forward(self, x: Tensor) -> Tensor:
        if not self.quantises:
            return (x.float() @ (self.codes.float() * self.scales).T).to(x.dtype)
        return self.product(tenon.quantize(x, tenon.Scheme(self.codes.dtype)))

    def product(self, x: tenon.Quantized) -> Tensor:
        return tenon.scaled_linear(x, tenon.Quantized(self.codes, self.scales))


class Qwen3Layer(torch.nn.Module):
    def __init__(self, sizes: Model, context: int, fp8: torch.dtype) -> None:
        super().__init__()
        self.head_size = size = sizes.heads.key_size
        self.widths = [heads * size for heads in (sizes.heads.query, sizes.heads.kv, sizes.heads.kv)]
        self.qkv, self.o, self.gate_up, self.down = (
            Fp8Linear(n, k, fp8) for n, k in sizes.weights().values()
        )
        self.input_norm, self.mlp_norm, self.q_norm, self.k_norm = (
            torch.empty(width, dtype=torch.bfloat16).uniform_(0.75, 1.25)
            for width in (sizes.hidden, sizes.hidden, size, size)
        )
        frequencies = 1e6 ** -(torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(context), frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        residual = step.x + step.residual
        qkv = self.qkv(tenon.rms_norm(residual, self.input_norm))
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in qkv.split(self.widths, -1))
        q, k = tenon.rms_norm(q, self.q_norm), tenon.rms_norm(k, self.k_norm)
        q, k = tenon.rope(q, k, tenon.Rotation(step.positions, self.cos, self.sin))
        cache = step.cache()
        tenon.write_cache(k, v, cache, step.slots)
        attended = tenon.paged_attention(q, cache, step.block_table, step.lengths)

        residual = self.o(attended.flatten(1)) + residual
        gate_up = self.gate_up(tenon.rms_norm(residual, self.mlp_norm))
        return self.down(tenon.gated_activation(gate_up)), residual


def fused_by_hand(layer: Qwen3Layer, step: Step) -> tuple[Tensor, Tensor]:
    """What the pass should make of the layer, bit for bit."""
    scheme, residual = tenon.Scheme(layer.qkv.codes.dtype), step.residual.clone()
    add_norm = partial(tenon.rms_norm_quantize, scheme=scheme, residual=residual, residual_out=residual)
    qkv = layer.qkv.product(add_norm(step.x, layer.input_norm))
    cache = step.cache()
    q = tenon.rope_and_cache(
        *(part.unflatten(-1, (-1, layer.head_size)) for part in qkv.split(layer.widths, -1)),
        *(tenon.Rotation(step.positions, layer.cos, layer.sin), cache, step.slots),
        q_norm_weight=layer.q_norm,
        k_norm_weight=layer.k_norm,
    )
    attended = tenon.paged_attention(q, cache, step.block_table, step.lengths)
    gate_up = layer.gate_up.product(add_norm(layer.o(attended.flatten(1)), layer.mlp_norm))
    return layer.down.product(tenon.gated_activation_quantize(gate_up, scheme)), residual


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


def distance(rows: Tensor, reference: Tensor) -> float:
    """Return the relative distance of the worst token."""
    return float(((rows - reference).norm(dim=-1) / reference.norm(dim=-1)).max())


def compare(layer: Qwen3Layer, compiled: dict[str, Layer], step: Step) -> bool:
    before, _ = results(compiled["unfused"], step)
    after, agree = results(compiled["fused"], step)
    print(f"slots that the step does not own are {'unchanged' if agree else 'CHANGED'}")
    by_hand, _ = results(partial(fused_by_hand, layer), step)
    identical = all(torch.equal(after[name], by_hand[name]) for name in after)
    agree &= identical
    print(f"the fused layer {'has' if identical else 'LACKS'} the bits of the fused operators called by hand")
    linears = (layer.qkv, layer.o, layer.gate_up, layer.down)
    for linear in linears:
        linear.quantises = False
    exact, _ = results(layer, step)
    for linear in linears:
        linear.quantises = True
    for name, truth in exact.items():
        unfused, fused = distance(before[name], truth), distance(after[name], truth)
        apart = distance(after[name], before[name])
        close = fused <= MOST_ERROR_RATIO * unfused
        agree &= close
        print(
            f"{name:9} error from unquantised activations: unfused {unfused:.2e}, fused {fused:.2e}; "
            f"between the two {apart:.2e}: {'agree' if close else 'DIFFER'}"
        )
    return agree


def census_of(layer: Layer, step: Step) -> Census:
    layer(step)
    with take_census(step.x.device) as census:
        for _ in range(CENSUS_STEPS):
            layer(step)
    return census


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    on_gpu = device.type != "cpu"
    sizes, context = (QWEN3_8B, 1024) if on_gpu else (SMALL, 64)
    print(
        f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, torch {torch.__version__}, {sizes.name}"
    )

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
    passed = compare(layer, compiled, step)
    passed &= fusion.counts == EXPECTED
    print(f"fused: {dict(fusion.counts)}")

    launches = {}
    for name, function in compiled.items():
        census = census_of(function, step)
        launches[name] = sum(calls for calls, _ in census.values()) / CENSUS_STEPS
        seconds = sum(seconds for _, seconds in census.values()) / CENSUS_STEPS
        print(f"\ncensus of {CENSUS_STEPS} steps, {name}{'' if on_gpu else ' (only kernels of Tenon)'}:")
        Console(width=110).print(census_table(census))
        print(f"{name}: {launches[name]:g} launches and {seconds * 1e6:.1f} µs of kernels a step")
    passed &= launches["fused"] < launches["unfused"]

    if on_gpu:
        replays = measure({name: [partial(function, step)] for name, function in compiled.items()}, device)
        times = ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in replays.items())
        print(f"\nCUDA graph replay: {times} ({replays['unfused'] / replays['fused']:.2f}x)")
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
