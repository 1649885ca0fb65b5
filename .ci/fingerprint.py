"""Prints each operator's schema and a digest of its results, to compare between PyTorch versions."""

import hashlib
import math
import sys

import torch

import tenon


def values(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Small multiples of 1/8, which depend on neither PyTorch's generator nor its rounding."""
    index = torch.arange(math.prod(shape)) + sum(shape)
    return ((index * index % 251 % 31 - 15) / 8).view(shape).to(dtype)


def written_cache(fused: bool) -> tenon.KvCache:
    k, v = (torch.zeros(2, 4, 2, 32, dtype=torch.float8_e4m3fn) for _ in range(2))
    cache = tenon.KvCache(k, v, "nhd", torch.tensor([0.5]), torch.tensor([2.0]))
    if fused:
        tenon.rope_and_cache(Q, K, V, ROTATION, cache, torch.arange(5))
    else:
        tenon.write_cache(K, V, cache, torch.arange(5))
    return cache


def written_rows(fused: bool) -> list[torch.Tensor]:
    cache, latent, rope, slots = (
        torch.zeros(2, 4, 96).bfloat16(),
        values(5, 64),
        values(5, 32),
        torch.arange(5),
    )
    if fused:
        return [cache, tenon.mla_prepare(values(5, 4, 64), Q, latent, rope, ROTATION, cache, slots)]
    tenon.write_mla_cache(latent, rope, cache, slots)
    return [cache]


def sorted_experts() -> list[torch.Tensor]:
    pairs, weights, _, totals = tenon.sort_experts(*ROUTED, 4, block=4)
    return [pairs[: totals[0]], weights[: totals[0]], totals]  # The rest is not written.


Q, K, V = values(5, 4, 32), values(5, 2, 32), values(5, 2, 32).flip(0)
ROTATION = tenon.Rotation(torch.arange(5), values(5, 16), values(6, 16)[1:])
STARTS = torch.tensor([0, 2, 5], dtype=torch.int32)
LSE = values(4, 5, dtype=torch.float32)
X, FP8 = values(5, 256), tenon.Scheme(torch.float8_e4m3fn, 128)
CODES = tenon.Quantized(values(48, 256, dtype=FP8.dtype), torch.tensor([[0.5, 2.0]]))
BATCH = tenon.Quantized(values(5, 16, 32, dtype=FP8.dtype), torch.tensor([0.5]))
PAGES = torch.tensor([[1], [0], [2], [0], [1]], dtype=torch.int32), torch.tensor([4, 1, 2, 3, 4]).int()
ROUTED = tenon.route(values(5, 4), 2, scoring="sigmoid", renormalize=True)
EXPERTS = tenon.Experts(values(4, 64, 256) / 16), tenon.Experts(values(4, 256, 32))

RESULTS = {
    "attention": [tenon.varlen_attention(Q, K, V, STARTS, STARTS, causal=True, scale=0.25, window=(1, 0))],
    "batched_linear": [tenon.batched_linear(Q, BATCH, values(5, 16), group=32)],
    "convert_fp8": [*tenon.convert_fp8(CODES, torch.float8_e4m3fnuz)],
    "gated_activation": [tenon.gated_activation(Q, "situ", beta=4.0, linear_beta=25.0)],
    "gated_activation_quantize": [*tenon.gated_activation_quantize(X, FP8, limit=1.0)],
    "layer_norm": [tenon.layer_norm(Q, values(32), None)],
    "linear": [tenon.linear(Q, values(48, 32), values(48), out_dtype=torch.float32)],
    "merge_attention": [tenon.merge_attention(Q, LSE, Q.flip(0), -LSE, tokens_with_a=3)],
    "merge_parts": [tenon.merge_parts(torch.stack([Q, Q.flip(0)]), torch.stack([LSE, -LSE]))],
    "mla_attention": [tenon.mla_attention(values(5, 4, 64), Q, values(3, 4, 96), *PAGES, scale=0.125)],
    "mla_prepare": written_rows(fused=True),
    "moe": [tenon.moe(X, *ROUTED, *EXPERTS)],
    "quantize": [*tenon.quantize(X, tenon.Scheme(torch.float4_e2m1fn_x2, 32, "even"))],
    "rms_norm": [*tenon.add_rms_norm(K.half(), V.half(), None, round_steps=True)],
    "rms_norm_quantize": [*(tenon.rms_norm_quantize(X, values(256), tenon.Scheme(torch.int8)) or ())],
    "rope": [tenon.rope(Q, None, ROTATION)[0]],
    "rope_and_cache": [*written_cache(fused=True)[:2]],
    "route": [*ROUTED],
    "scaled_linear": [tenon.scaled_linear(tenon.quantize(X, FP8), CODES, values(48))],
    "shuffle_scales": [tenon.shuffle_scales((values(40, 9) * 8 + 127).to(torch.uint8))],
    "shuffle_weight": [tenon.shuffle_weight(values(32, 32))],
    "sort_experts": sorted_experts(),
    "write_cache": [*written_cache(fused=False)[:2]],
    "write_mla_cache": written_rows(fused=False),
}

print(f"PyTorch {torch.__version__}", file=sys.stderr)
for schema in sorted(torch._C._jit_get_all_schemas(), key=str):
    namespace, name = schema.name.split("::")
    if namespace == "tenon":  # An operator that RESULTS lacks is an error.
        data = b"".join(result.view(torch.uint8).numpy().tobytes() for result in RESULTS.pop(name))
        print(schema, hashlib.sha256(data).hexdigest())
if RESULTS:
    sys.exit(f"Not registered: {', '.join(RESULTS)}")
