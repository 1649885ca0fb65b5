"""One Qwen3 decoder layer, written with the unfused operators and compiled without and with the fusion pass.

The linear layers are fp8, and the step decodes one token for each of 8 sequences. A GPU gets Qwen3-8B's
dimensions and the CPU small ones. Exits with 1 unless every pattern fuses, launches fall and results agree.
"""

from collections.abc import Callable
from typing import Any

import torch
from measure import Args, Verdicts, main, show_census, token_errors, verdict
from torch import Tensor

import tenon
from tenon._testing.memory import for_timing
from tenon._testing.models import QWEN3_8B, Heads, Model
from tenon.bench.layers.decoder import Qwen3, Sizes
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

Run = Callable[[], tuple[Tensor, Tensor]]


class Unfused:
    """Stands for `tenon` in the layer, and takes each fused operator's steps one by one."""

    quantize = staticmethod(tenon.quantize)
    scaled_linear = staticmethod(tenon.scaled_linear)
    paged_attention = staticmethod(tenon.paged_attention)

    def rms_norm_quantize(self, x: Tensor, weight: Tensor, scheme: tenon.Scheme, **given: Tensor) -> Any:
        total = torch.add(x, given["residual"], out=given["residual_out"])
        return self.quantize(tenon.rms_norm(total, weight), scheme)

    def gated_activation_quantize(self, x: Tensor, scheme: tenon.Scheme) -> Any:
        return self.quantize(tenon.gated_activation(x), scheme)

    def rope_and_cache(self, q: Any, k: Any, v: Any, rotation: Any, *place: Any, **norms: Tensor) -> Any:
        q, k = tenon.rms_norm(q, norms["q_norm_weight"]), tenon.rms_norm(k, norms["k_norm_weight"])
        q, k = tenon.rope(q, k, rotation)
        tenon.write_cache(k, v, *place)
        return q


class Unquantised(Unfused):
    """Leaves the products' inputs in bf16, as a yardstick."""

    quantize = staticmethod(lambda x, scheme: x)
    scaled_linear = staticmethod(lambda x, w: (x.float() @ (w.codes.float() * w.scales).T).to(x.dtype))


def running_on(ops: Any, layer: Qwen3) -> Run:
    return lambda: layer.forward(lambda step: step.run(ops))


def results(layer: Qwen3, run: Run) -> tuple[dict[str, Tensor], bool]:
    """Run, and restore the cache. Return a row for each token, and whether all other slots were unchanged."""
    before = layer.kv.clone()
    output, residual = run()
    written = layer.slots // PAGE, slice(None), layer.slots % PAGE
    rows = {"output": output, "residual": residual, "cache": layer.kv[written].flatten(1)}
    layer.kv[written] = before[written]
    return {name: tensor.float() for name, tensor in rows.items()}, torch.equal(layer.kv, before)


def compare(layer: Qwen3, compiled: dict[str, Run]) -> Verdicts:
    by_hand, _ = results(layer, layer.forward)
    exact, _ = results(layer, running_on(Unquantised(), layer))
    fused, unchanged = results(layer, compiled["fused"])
    unfused, _ = results(layer, compiled["unfused"])
    yield verdict("slots that the step does not own are unchanged", unchanged)
    identical = all(torch.equal(fused[name], by_hand[name]) for name in fused)
    yield verdict("the fused layer has the bits of the fused operators called by hand", identical)
    for name, truth in exact.items():
        after, before = (float(token_errors(rows[name], truth).max()) for rows in (fused, unfused))
        finding = f"{name:9} error from unquantised activations: unfused {before:.2e}, fused {after:.2e}"
        yield verdict(finding, after <= MOST_ERROR_RATIO * before)


def decode(args: Args) -> Verdicts:
    device = torch.device(args.device)
    on_gpu = device.type != "cpu"
    torch.manual_seed(0)
    with for_timing(device):
        layer = Qwen3(Sizes(TOKENS, 1024, QWEN3_8B) if on_gpu else Sizes(TOKENS, 64, SMALL))
    fusion = FusionPass()
    options = {"fx_graph_cache": False, "compile_threads": 1}  # The pass counts only graphs that it sees.
    compiled = {
        name: torch.compile(
            running_on(Unfused(), layer), fullgraph=True, dynamic=False, options=options | extra
        )
        for name, extra in (("unfused", {}), ("fused", {"post_grad_custom_post_pass": fusion}))
    }
    yield from compare(layer, compiled)
    yield verdict(f"fused: {dict(fusion.counts)}", fusion.counts == EXPECTED)

    launches = {}
    for name, function in compiled.items():
        title = f"\n{name}{'' if on_gpu else ' (only kernels of Tenon)'}"
        census = show_census(title, function, CENSUS_STEPS, layer.kv.device)
        launches[name], seconds = (sum(each) / CENSUS_STEPS for each in zip(*census.values(), strict=True))
        print(f"{name}: {launches[name]:g} launches and {seconds * 1e6:.1f} µs of kernels a step")
    yield verdict("launches fall", launches["fused"] < launches["unfused"])

    if on_gpu:
        replays = measure({name: [function] for name, function in compiled.items()}, device)
        times = ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in replays.items())
        print(f"\nCUDA graph replay: {times} ({replays['unfused'] / replays['fused']:.2f}x)")


if __name__ == "__main__":
    main(__doc__, [decode], device="cuda" if torch.cuda.is_available() else "cpu")
