"""Draws the linear layers and the weight shuffle."""

import torch

from tenon._testing.gemm import batched_linear_call, linear_call, scaled_linear_call, shuffle_call
from tenon._testing.memory import BF16, FP16, FP32
from tenon.reference._quant import FP4
from tests.property.dice import round_up


def _product(dice):
    """Return M, N and K."""
    if dice.large:  # A split K, many columns, many rows, or more tiles than multiprocessors
        highs = dice.pick(
            (64, 300, 16384), (64, 24000, 200), (9000, 140, 300), (200, 12000, 140), (1200,) * 3
        )
        highs = (3000, 3000, 300) if dice.chance(0.05) else highs
    else:
        highs = dice.pick((20, 40, 2100), (70, 140, 280), (150, 140, 140), (20, 400, 70))
    m, n, k = map(dice.size, highs)
    return dice.count(m), dice.count(n), dice.count(round_up(k, dice.pick(1, 16)))


def linear(dice):
    (m, n, k), shuffled = _product(dice), dice.chance(0.3)
    if shuffled:
        n, k = round_up(max(n, 1), 16), round_up(max(k, 1), 8)
    return linear_call, {
        "m": tuple(dice.sizes(m, *[m] * dice.pick(0, 2, 3))) if dice.chance(0.15) else m,
        "n": n,
        "k": k,
        "dtype": dice.half(),
        "shuffled": shuffled,
        "bias": dice.pick(None, None, BF16, FP16, FP32),
        "out": dice.pick(None, None, BF16, FP16, FP32),
        "out_pad": dice.pad(),
        **dice.placement(),
    }


def scaled_linear(dice):
    (m, n, k), shuffled = _product(dice), dice.chance(0.3)
    codes = dice.pick(torch.int8, "fp8", "fp8", "other")
    blocks = codes != torch.int8 and dice.chance()
    return scaled_linear_call, {
        "m": m,
        "n": round_up(max(n, 1), 16) if shuffled else n,
        "k": k,
        "codes": codes,
        "scales": "block" if blocks else dice.pick("rows", "rows", "x", "weight", "none"),
        "by_column": dice.chance(),
        "shuffled": shuffled,
        "weight_k": round_up(max(k, 1), dice.pick(16, 16, 128)) if shuffled else 0,
        "bias": dice.pick(None, None, BF16, FP16, FP32),
        "out": dice.floating(),
        "out_pad": dice.pad(),
        **dice.placement(),
    }


def batched_linear(dice):
    codes = dice.pick("fp8", "other", FP4)
    highs = dice.limit((4, 70, 140, 600), (16, 300, 520, 4200))
    batch, m, n, k = dice.sizes(dice.limit(200_000, 6_000_000), *highs)
    return batched_linear_call, {
        "shape": (batch, dice.count(m), n, round_up(k, 2 if codes == FP4 else 1)),
        "dtype": dice.half(),
        "codes": codes,
        "group": 0 if codes == FP4 else dice.sometimes(32, 96, 512, otherwise=0),
        "bias": dice.sometimes(BF16, FP16, FP32),
        "out_scale": dice.sometimes(0.3),
        "out": dice.sometimes(BF16, FP16, FP32),
        "x_order": dice.sometimes((1, 0, 2), (2, 1, 0), otherwise=(0, 1, 2)),
        "weight_order": dice.sometimes((0, 2, 1), (1, 2, 0), otherwise=(0, 1, 2)),
        "out_order": dice.pick((0, 1, 2), (1, 0, 2)),
    }


def shuffle_weight(dice):
    dtype = dice.pick(BF16, FP16, FP32, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8, torch.int64)
    rows, chunk = dice.sometimes(1, 5, 32, otherwise=16), dice.sometimes(32, 48, otherwise=16)
    halves = dice.chance(0.3)
    matrices, blocks, chunks = dice.sizes(dice.limit(60, 4000), 4, 200, 200)
    shape = (matrices, blocks * rows * (1 + halves), chunks * chunk // dtype.itemsize)
    options = {"block_rows": rows, "chunk_bytes": chunk, "interleave_halves": halves}
    return shuffle_call, {"shape": shape[dice.pick(0, 1) :], "dtype": dtype} | options | dice.placement()
