"""AITER's forms of Tenon's test inputs. Its layouts are stated here apart from the reference."""

import torch

from tenon import Experts, KvCache, Scheme, aiter, quantize, reference
from tenon._testing.cache import make_heads
from tenon._testing.judge import Near, Same
from tenon._testing.memory import BF16, FP32, int32, normal
from tenon._testing.rope import make_rotation
from tenon.reference._numbers import bits

BLOCKS, PAGE, HEADS, KV_HEADS, SIZE = 7, 16, 4, 2, 64


def qkv(tokens):
    """Slices of one matrix, as vLLM passes them."""
    return make_heads(tokens, [HEADS, KV_HEADS, KV_HEADS], [SIZE] * 3, BF16, qkv=True)


def tables(width, rows=40):
    """cos and sin as vLLM holds them: the halves of one table."""
    rotation = make_rotation(0, 2 * width, BF16, rows=rows)
    return rotation.cos, rotation.sin


def dense_cache(fp8=False):
    """Random keys and values [blocks, page, heads, D]."""
    return KvCache(*(normal((BLOCKS, PAGE, KV_HEADS, SIZE), aiter.dtypes.fp8 if fp8 else BF16) for _ in "kv"))


def laid_out(cache, layout):
    """Copy a dense cache's keys and values into one of AITER's layouts."""
    k, v = cache.k.clone(), cache.v.clone()
    x = 16 // k.itemsize
    if layout == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    elif layout != "NHD":
        k = k.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4)
        v = v.permute(0, 2, 3, 1) if layout == "classic" else v.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2)
    return k.contiguous(), v.contiguous()


def tiled(scales, rows):
    """Move each e8m0 scale to the offset that AITER gives it, in a padded matrix of ones."""
    columns = (scales.shape[1] + 7) // 8 * 8
    n, c = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    offset = n // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + n % 16 * 4 + c // 4 % 2 * 2 + n // 16 % 2
    result = torch.full((rows * columns,), 127, dtype=torch.uint8)
    result[offset] = bits(scales)
    return result.view(rows, columns)


def transposed(scales):
    """The order of `transpose_scale`: the same shape and strides, with (m, g) at the offset g * M + m."""
    return bits(scales).T.flatten().view(scales.shape).view(scales.dtype)


def mxfp4_experts(count, n, k):
    """Experts with a bias, whose codes and scales are plain bytes, as vLLM holds them."""
    parts = quantize(normal((count * n, k)) / k**0.5, Scheme(torch.float4_e2m1fn_x2, 32, "even"))
    return Experts(*(part.view(torch.uint8).view(count, n, -1) for part in parts), normal((count, n), FP32))


def alternating(experts):
    """gpt-oss's order of rows: a gate's, and then its up's."""
    return Experts(*(x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for x in experts))


def scaled_latents():
    """A cache of 48 random rows in `fp8_ds_mla`."""
    cache = torch.zeros(3, 16, 656, dtype=torch.uint8).view(aiter.dtypes.fp8)
    reference.write_scaled_mla_cache(normal((48, 512)), normal((48, 64)), cache, torch.arange(48))
    return cache


def chosen_slots(counts, holes=False):
    """So many of 48 slots for each token: as a table, and as the starts and entries of a longer list."""
    table = torch.rand(len(counts), 48).argsort(1).int()
    if holes:
        table[:, 2::3] = -1
    listed = torch.arange(48) < int32(counts)[:, None]
    starts = int32([0, *counts]).cumsum(0, dtype=torch.int32)
    return table.where(listed, -1), starts, torch.cat([table[listed], int32([7] * 5)])


def assert_near(got, expected, slack=1e-4):
    """Every element is within a step of its type, plus `slack`."""
    assert got.shape == expected.shape
    expected, info = expected.double(), torch.finfo(got.dtype)
    assert not expected.isnan().any()
    half_step = info.eps / 2 * (expected.abs() - info.tiny).nan_to_num(posinf=0)  # `Near` adds the other.
    assert not (fault := Near(got, expected, (slack + half_step).clamp(min=0)).fault(got)), fault


def assert_same(got, expected):
    assert not (fault := Same(bits(got), bits(expected)).fault(bits(got))), fault
