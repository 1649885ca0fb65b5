"""The matrix products' cases for the shared tests."""

import torch

from tenon._testing.gemm import (
    batched_linear_call,
    gated_linear_call,
    linear_call,
    quantizing_linear_call,
    scaled_linear_call,
    shuffle_call,
)
from tenon._testing.memory import BF16, FP16, FP32, poisoned
from tenon._testing.packed import packed_linear_call
from tenon.reference._quant import FP4
from tests.ops.activation.cases import activation_options
from tests.support.cases import FAR_ROWS, Cases, round_up, strides
from tests.support.loudness import louden, proportional


def _product(draw):
    """Return M, N and K."""
    if draw.large:  # A split K, many columns, many rows, or more tiles than multiprocessors
        highs = draw.pick(
            (64, 300, 16384), (64, 24000, 200), (9000, 140, 300), (200, 12000, 140), (1200,) * 3
        )
        highs = (3000, 3000, 300) if draw.chance(0.05) else highs
    else:
        highs = draw.pick((20, 40, 2100), (70, 140, 280), (150, 140, 140), (20, 400, 70))
    m, n, k = map(draw.size, highs)
    return draw.count(m), draw.count(n), draw.count(round_up(k, draw.pick(1, 16)))


def draw_linear(draw):
    (m, n, k), shuffled = _product(draw), draw.chance(0.3)
    if shuffled:
        n, k = round_up(max(n, 1), 16), round_up(max(k, 1), 8)
    return {
        "m": tuple(draw.sizes(m, *[m] * draw.pick(0, 2, 3))) if draw.chance(0.15) else m,
        "n": n,
        "k": k,
        "dtype": draw.half(),
        "shuffled": shuffled,
        "bias": draw.pick(None, None, BF16, FP16, FP32),
        "out": draw.pick(None, None, BF16, FP16, FP32),
        "out_pad": draw.pad(),
        **draw.placement(),
    }


def draw_scaled_linear(draw):
    (m, n, k), shuffled = _product(draw), draw.chance(0.3)
    codes = draw.pick(torch.int8, "fp8", "fp8", "other")
    blocks = codes != torch.int8 and draw.chance()
    return {
        "m": m,
        "n": round_up(max(n, 1), 16) if shuffled else n,
        "k": k,
        "codes": codes,
        "scales": "block" if blocks else draw.pick("rows", "rows", "x", "weight", "none"),
        "by_column": draw.chance(),
        "shuffled": shuffled,
        "weight_k": round_up(max(k, 1), draw.pick(16, 16, 128)) if shuffled else 0,
        "bias": draw.pick(None, None, BF16, FP16, FP32),
        "out": draw.floating(),
        "out_pad": draw.pad(),
        **draw.placement(),
    }


def draw_gated_linear(draw):
    m, n, k = _product(draw)
    return activation_options(draw) | {
        "m": tuple(draw.sizes(m, m, m)) if draw.chance(0.1) else m,
        "n": round_up(n, draw.pick(1, 8, 8)),
        "k": round_up(k, draw.pick(1, 8)),
        "dtype": draw.half(),
        "bias": draw.sometimes(BF16, FP16, FP32),
        "out_pad": draw.pad(),
        **draw.placement(),
    }


def draw_quantizing_linear(draw):
    settings = draw_scaled_linear(draw) | {"codes": draw.pick("fp8", "other"), "dtype": draw.half()}
    del settings["scales"]
    return settings | ({"m": draw.size(16)} if draw.chance() else {})


def packed_format(draw):
    kind = draw.pick("int4", "int4", "mxfp4", "nvfp4", "int8", "fp8")
    return {
        "format": kind,
        "group": None if kind.endswith("fp4") else draw.pick(32, 64, 128, 128, 512, 0),
        "zeros": kind.startswith("int") and draw.chance(),
        "other_fp8": draw.chance(0.3),
        "dtype": draw.half(),
    }


def draw_packed_linear(draw):
    (m, n, k), form = _product(draw), packed_format(draw)
    return form | {
        "m": tuple(draw.sizes(m, m, m)) if draw.chance(0.1) else m,
        "n": max(n, 1),
        "k": round_up(max(k, 1), 2 if form["format"].endswith("fp4") else 1),
        "exact": draw.chance(0.7),
        "bias": draw.pick(None, None, BF16, FP16, FP32),
        "out": draw.pick(None, None, BF16, FP16, FP32),
        "out_pad": draw.pad(),
        **draw.placement(),
    }


def packed_strides(call, name):
    if "." in name:
        return "contiguous" if name.endswith(".row_scales") else "aligned"
    return strides(merged_rank=3)(call, name)


def packed_names(*weights):
    return {
        f"{w}.{field}": f"{w}.{field}"
        for w in weights
        for field in ("codes", "scales", "zeros", "row_scales")
    }


def draw_batched_linear(draw):
    codes = draw.pick("fp8", "other", FP4, "none", "none")
    highs = draw.limit((4, 70, 140, 600), (16, 300, 520, 4200))
    batch, m, n, k = draw.sizes(draw.limit(200_000, 6_000_000), *highs)
    return {
        "shape": (
            batch,
            draw.count(m),
            round_up(n, draw.pick(1, 8)),
            round_up(k, draw.pick(2 if codes == FP4 else 1, 8)),
        ),
        "dtype": draw.half(),
        "codes": codes,
        "group": 0 if codes in (FP4, "none") else draw.sometimes(32, 96, 512, otherwise=0),
        "bias": draw.sometimes(BF16, FP16, FP32),
        "out_scale": draw.sometimes(0.3),
        "out": draw.sometimes(BF16, FP16, FP32),
        "x_order": draw.sometimes((1, 0, 2), (2, 1, 0), otherwise=(0, 1, 2)),
        "weight_order": draw.sometimes((0, 2, 1), (1, 2, 0), otherwise=(0, 1, 2)),
        "out_order": draw.pick((0, 1, 2), (1, 0, 2)),
    }


def draw_shuffle_weight(draw):
    dtype = draw.pick(BF16, FP16, FP32, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8, torch.int64)
    rows, chunk = draw.sometimes(1, 5, 32, otherwise=16), draw.sometimes(32, 48, otherwise=16)
    halves = draw.chance(0.3)
    matrices, blocks, chunks = draw.sizes(draw.limit(60, 4000), 4, 200, 200)
    shape = (matrices, blocks * rows * (1 + halves), chunks * chunk // dtype.itemsize)
    options = {"block_rows": rows, "chunk_bytes": chunk, "interleave_halves": halves}
    return {"shape": shape[draw.pick(0, 1) :], "dtype": dtype} | options | draw.placement()


def loud_linear(build, _):
    call = build()
    for operand in ("x", "weight"):
        louden(call, f"{operand} bias", "out")
    return call


def loud_gated_linear(build, _):
    """The halves stay within fp16's range, as `linear`'s result must, and their products near its end."""
    return build(gain=40.0, limit=0.0)


def loud_batched_linear(build, _):
    call = build(out_scale=0.3)
    louden(call, "x bias out_scale")
    return call


OPERANDS = {"x.codes": "x", "x.scales": "x_scale", "weight.codes": "weight", "weight.scales": "weight_scale"}

CASES = [
    Cases(
        "linear",
        linear_call,
        sample={"bias": True},
        options={"out": FP32, "shuffled": True},
        configurations={
            "a router": {"m": 2, "n": 10, "k": 2200, "out": FP32},
            "few rows": {"m": 5, "n": 144, "k": 600, "bias": True},
            "many rows": {"m": 140, "n": 272, "k": 512, "shuffled": True},
        },
        draw=draw_linear,
        share=3,
        loud=loud_linear,
        strides=strides(shuffled="weight", merged_rank=3),
        splits={"long rows": {"m": 4, "n": 48, "k": 4096, "out": FP32}},
        full_size={
            "decode": {"m": 16, "n": 2112, "k": 7168, "out": FP32},
            "prefill": {"m": 8192, "n": 512, "k": 4096, "out": FP32},
        },
        threaded={
            "streamed": {"m": 1, "n": 300, "k": 530, "out": FP32},
            "several groups": {"m": 600, "n": 130, "k": 200},
            "several slabs": {"m": 270, "n": 80, "k": 2104, "shuffled": True, "bias": True},
        },
        far_apart=({"m": FAR_ROWS, "n": FAR_ROWS}, "x weight out"),
        bad_values=[("layout", "Shuffled", "layout is 'Shuffled'"), ("out_dtype", FP32, "out has type")],
        refused=[
            ({"n": 24}, {"layout": "shuffled"}, "weight has shape [24, 64]"),
            ({"k": 60}, {"layout": "shuffled"}, "weight has shape [32, 60]"),
            ({"pad": 8}, {"layout": "shuffled"}, "weight has strides"),
            ({"m": (4, 2)}, {"out": poisoned((4, 3, 32), BF16)[:, :2]}, "out has strides"),
        ],
        bad_types=[("x", FP32), ("weight", FP16), ("weight", torch.float8_e4m3fn), ("out", torch.int32)],
    ),
    Cases(
        "scaled_linear",
        scaled_linear_call,
        sample={"codes": torch.int8, "bias": BF16},
        options={"k": 256, "codes": "fp8", "scales": "block"},
        configurations={
            "int8": {"m": 5, "n": 144, "k": 1040, "codes": torch.int8},
            "blocks": {"m": 5, "n": 272, "k": 1040, "scales": "block"},
        },
        draw=draw_scaled_linear,
        share=3,
        loud=proportional("x.scales bias", "out"),
        tokens=("x.codes x.scales out",),
        token_inputs="x.codes x.scales",
        strides=strides(free="x.scales weight.scales", shuffled="weight.codes"),
        scalars="x.scales weight.scales",
        reported=OPERANDS,
        fp8=[({}, "x")],
        splits={"blocks": {"m": 4, "k": 2048, "scales": "block", "out": FP32}},
        full_size={
            "decode": {"m": 16, "n": 2112, "k": 7168, "scales": "block"},
            "prefill": {"m": 8192, "n": 512, "k": 4096, "scales": "block"},
        },
        threaded={
            "int8, streamed": {"m": 1, "n": 300, "k": 530, "codes": torch.int8, "out": FP32},
            "blocks, several slabs": {"m": 270, "n": 144, "k": 2112, "scales": "block", "shuffled": True},
        },
        deepest={"streamed": {"m": 1}},
        bad_values=[("out_dtype", FP32, "out has type")],
        refused=[({"m": 1, "n": 1, "k": 2**17, "codes": torch.int8}, {}, "x has shape")],
        bad_types=[("x.codes", BF16), ("weight.codes", torch.float8_e4m3fn), ("weight.scales", BF16)],
    ),
    Cases(
        "gated_linear",
        gated_linear_call,
        sample={"bias": True},
        options={"activation": "situ", "limit": 1.5, "beta": 2.0, "linear_beta": 3.0},
        configurations={"few rows": {"m": 5, "n": 72, "k": 264}},
        draw=draw_gated_linear,
        share=2,
        loud=loud_gated_linear,
        strides=strides(merged_rank=3),
        splits={"long rows": {"m": 4, "n": 24, "k": 4096}},
        full_size={"decode": {"m": 16, "n": 1056, "k": 7168}, "prefill": {"m": 4096, "n": 1160, "k": 1024}},
        far_apart=({"m": FAR_ROWS, "n": FAR_ROWS // 2}, "x weight out"),
        bad_values=[("activation", "relu", "activation is 'relu'"), ("limit", -1.0, "limit is -1")],
        refused=[({}, {"weight": poisoned((33, 64), BF16)}, "weight has shape [33, 64]")],
        bad_types=[("x", FP32), ("weight", FP16), ("out", FP32)],
    ),
    Cases(
        "quantizing_linear",
        quantizing_linear_call,
        sample={"n": 144, "k": 272, "bias": BF16},
        options={"out": FP32, "shuffled": True},
        draw=draw_quantizing_linear,
        share=2,
        loud=proportional("x bias", "out"),
        strides=strides(free="weight.scales", shuffled="weight.codes"),
        reported=OPERANDS,
        fp8=[({}, "weight")],
        splits={"long rows": {"m": 4, "k": 2048, "out": FP32}},
        full_size={"decode": {"m": 4, "n": 2112, "k": 7168}, "prefill": {"m": 2048, "n": 512, "k": 4096}},
        far_apart=({"m": FAR_ROWS}, "x out"),
        bad_values=[("out_dtype", FP32, "out has type")],
        bad_types=[("x", FP32), ("weight.codes", torch.int8), ("weight.scales", BF16)],
    ),
    Cases(
        "packed_linear",
        packed_linear_call,
        sample={"zeros": True, "bias": BF16},
        options={"out": FP32},
        configurations={
            "few rows": {"m": 5, "n": 72, "k": 1120, "zeros": True},
            "many rows": {"m": 140, "n": 144, "k": 512, "format": "nvfp4"},
        },
        draw=draw_packed_linear,
        share=3,
        loud=proportional("x bias", "out"),
        strides=packed_strides,
        reported=packed_names("weight"),
        fp8=[({"format": "fp8"}, "weight.codes")],
        splits={"long rows": {"m": 4, "n": 48, "k": 4096, "out": FP32}},
        full_size={
            "decode": {"m": 16, "n": 2112, "k": 7168, "out": FP32},
            "prefill": {"m": 2048, "n": 512, "k": 4096, "out": FP32},
        },
        threaded={
            "streamed": {"m": 3, "n": 300, "k": 530, "zeros": True, "out": FP32},
            "several slabs": {"m": 270, "n": 80, "k": 2104, "format": "mxfp4"},
        },
        deepest={"tiled": {"m": 40}},
        far_apart=({"m": FAR_ROWS}, "x out"),
        bad_values=[
            ("weight.format", "mxfp4", "weight.format is 'mxfp4'"),
            ("weight.format", "int8", "weight.codes has shape"),
            ("weight.format", "fp8", "weight.codes has type uint8"),
            ("weight.format", "fp4", "weight.group is 128"),
            ("weight.group", 96, "weight.group is 96"),
            ("weight.group", 16, "weight.group is 16"),
            ("weight.group", -1, "weight.group is -1"),
            ("weight.group", 64, "weight.scales has shape"),
            ("weight.group", 0, "weight.scales is given"),
            ("weight.scales", None, "weight.scales is missing"),
            ("weight.n", 0, "weight.n is 0"),
            ("weight.n", 33, "weight.codes has shape"),
            ("weight.k", 250, "x has shape [3, 256]"),
            ("out_dtype", FP32, "out has type"),
        ],
        refused=[
            (
                {"format": "mxfp4"},
                {"weight.zeros": poisoned((2, 8, 16), torch.uint8)},
                "weight.zeros is given",
            )
        ],
        bad_types=[
            ("x", FP32),
            ("weight.scales", FP16),
            ("weight.codes", torch.int8),
            ("weight.row_scales", BF16),
        ],
    ),
    Cases(
        "batched_linear",
        batched_linear_call,
        sample={"bias": BF16, "out_scale": 0.5},
        options={"group": 32},
        configurations={"several groups": {"shape": (2, 3, 40, 300)}},
        draw=draw_batched_linear,
        loud=loud_batched_linear,
        tokens=("", "x out"),
        strides=strides(free="x weight.codes weight.scales bias out_scale"),
        reported=OPERANDS,
        fp8=[({}, "weight")],
        threaded={"several tiles": {"shape": (5, 20, 70, 200)}},
        deepest={"tiled": {"shape": (2, 20, 32, 64)}},
        bad_values=[("group", 48, "group is 48"), ("group", -32, "group is -32")],
        bad_types=[("x", FP32), ("weight.codes", torch.int8)],
    ),
    Cases(
        "shuffle_weight",
        shuffle_call,
        sample={},
        draw=draw_shuffle_weight,
        moves=("weight", "out"),
        tokens=("weight out",),
        strides=strides(contiguous="out"),
        far_apart=({"shape": (FAR_ROWS, 64)}, "weight"),
        bad_values=[
            ("block_rows", 0, "block_rows is 0"),
            ("block_rows", 5, "weight has shape [32, 64]"),
            ("block_rows", 2**32 + 16, "block_rows is 4294967312"),
            ("chunk_bytes", 8, "chunk_bytes is 8"),
            ("chunk_bytes", -16, "chunk_bytes is -16"),
            ("chunk_bytes", 48, "weight has shape [32, 64]"),
        ],
        bad_types=[("out", FP16)],
    ),
]
