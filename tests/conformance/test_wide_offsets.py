"""Offsets past 2^31 bytes, and past 2^31 and 2^32 elements.

On the CPU the memory is mapped lazily. On a GPU it is real, so each test loops over its cases: parallel
workers would otherwise hold many such allocations at once.
"""

import pytest
import torch

import tenon
from tenon import KvCache, Quantized, Scheme, reference
from tests.support.attention import merge_call, varlen_call
from tests.support.cases import BF16
from tests.support.gemm import linear_call, shuffle_call
from tests.support.memory import int32, int64, vast
from tests.support.rope import rope_call
from tests.support.rowwise import activation_call, rms_norm_call

pytestmark = pytest.mark.large_on_gpu

ROWS = 48
# A call, and the tensors whose rows are moved 192 MiB apart
FAR_APART = [
    (lambda _: rms_norm_call(shape=(ROWS, 64), add=True), "x residual out residual_out"),
    (lambda _: activation_call(shape=(ROWS, 64)), "x out"),
    (lambda _: linear_call(m=ROWS, n=ROWS), "x weight out"),
    (lambda _: shuffle_call(shape=(ROWS, 64)), "weight"),
    (lambda _: rope_call(tokens=ROWS), "q k q_out k_out"),
    (lambda _: varlen_call(q_lens=[40, 8], lse=False), "q k v out"),
    (lambda fp8: merge_call(fp8, shape=(ROWS, 3, 64), lse=False), "a b out"),
]


def kernels(target, operator, arguments):
    with target.force():
        return tenon.plan(operator, **arguments).candidates


def test_block_ids_from_65536(target):
    for layout in ("nhd", "shuffled"):
        write_and_read_far_blocks(target, layout)


def write_and_read_far_blocks(target, layout):
    blocks = [0, 65536, 131072, 262144]
    shapes = {"nhd": [(16, 8, 128)] * 2, "shuffled": [(8, 16, 16, 8), (8, 2, 128, 8)]}[layout]
    cache = KvCache(*(vast((blocks[-1] + 1, *shape), BF16) for shape in shapes), layout)
    for block in blocks:
        v = torch.full((16, 8, 128), 5.0 if block else 1.0, dtype=BF16)
        slots = 16 * block + torch.arange(16)
        write = {"k": -v, "v": v, "cache": cache, "slots": slots}
        target.launch(tenon.write_cache, write, *kernels(target, tenon.write_cache, write))

    expected = torch.tensor([1.0, 5.0, 5.0, 5.0], dtype=BF16)[:, None, None].expand(4, 8, 128)
    k, v = reference.read_cache(cache, 16 * int64(blocks) + 15)
    assert torch.equal(k, -expected.double())
    assert torch.equal(v, expected.double())

    q, lse = torch.full((4, 8, 128), 1 / 128, dtype=BF16), torch.empty(8, 4)
    batch = {"cache": cache, "block_table": int32(blocks)[:, None], "kv_lens": int32([16] * 4)}
    read = {"q": q, "scale": 1.0, "lse": lse, **batch}
    for kernel in kernels(target, tenon.paged_attention, read):
        out = target.launch(tenon.paged_attention, read, kernel)
        assert torch.equal(out, expected), kernel
        # Each logit is the key's one value, so the LSE shows which keys were read.
        torch.testing.assert_close(lse.T, torch.tensor(16.0).log() - expected[..., 0].float())


def test_rows_far_apart(target):
    columns = vast((ROWS, 96 << 20), BF16)[:, :2048].split(512, -1)
    for build, names in FAR_APART:
        run_far_apart(target, build(target.fp8_type), names, columns)


def test_quantised_rows_far_apart(target):
    memory = vast((ROWS, 192 << 20), torch.uint8)
    x, out = memory[:, :512].view(BF16), memory[:, 512 : 512 + 2 * ROWS].view(BF16)
    x.copy_(torch.randn(x.shape))
    for dtype in (torch.int8, target.fp8):
        scheme = Scheme(dtype, "token")
        codes, scales = reference.quantize(x.contiguous(), scheme)
        far = Quantized(memory[:, 1024:1280].view(dtype), torch.empty_like(scales))
        quantize = {"x": x, "scheme": scheme, "out": far}
        target.launch(tenon.quantize, quantize, *kernels(target, tenon.quantize, quantize))
        assert torch.equal(far.codes.view(torch.uint8), codes.view(torch.uint8))

        near = Quantized(codes, scales)
        product = {"x": far, "weight": far, "out": out}
        for kernel in kernels(target, tenon.scaled_linear, product):
            expected = target.launch(tenon.scaled_linear, {"x": near, "weight": near}, kernel)
            out.zero_()
            assert torch.equal(target.launch(tenon.scaled_linear, product, kernel), expected), kernel


def run_far_apart(target, call, names, columns):
    far = {
        name: part[:, : call[name][0].numel()].view(call[name].shape)
        for name, part in zip(names.split(), columns, strict=False)
    }
    arguments = call.arguments | far
    for kernel in kernels(target, call.operator, arguments):
        for name, tensor in far.items():
            tensor.copy_(call[name])
        target.launch(call.operator, arguments, kernel)
        for expectation in call.expectations:
            [name] = [name for name, tensor in call.tensors().items() if tensor is expectation.tensor]
            assert not expectation.fault(arguments[name]), kernel
