"""AITER's forms of Tenon's test inputs. Its layouts are stated here apart from the reference."""

import torch

from tenon import KvCache, aiter
from tenon._testing.cache import make_heads
from tenon._testing.judge import Near, Same
from tenon._testing.memory import BF16, normal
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


def assert_near(got, expected, slack=1e-4):
    """Every element is within a step of its type, plus `slack`."""
    assert got.shape == expected.shape
    expected, info = expected.double(), torch.finfo(got.dtype)
    assert not expected.isnan().any()
    half_step = info.eps / 2 * (expected.abs() - info.tiny).nan_to_num(posinf=0)  # `Near` adds the other.
    assert not (fault := Near(got, expected, (slack + half_step).clamp(min=0)).fault(got)), fault


def assert_same(got, expected):
    assert not (fault := Same(bits(got), bits(expected)).fault(bits(got))), fault
