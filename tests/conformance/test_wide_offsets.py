"""Offsets past 2^31 bytes, and past 2^31 and 2^32 elements.

On the CPU the memory is mapped lazily. On a GPU it is real, so each test loops over its cases: parallel
workers would otherwise hold many such allocations at once.
"""

import pytest
import torch

import tenon
from tenon import Experts, KvCache, Quantized, Scheme, reference
from tenon._testing.memory import BF16, Mirror, int32, int64, placed
from tenon._testing.mla import mla_call, prepare_call, write_mla_call
from tenon._testing.moe import moe_call
from tenon.reference._numbers import bits
from tests.support.cases import FAR_ROWS
from tests.support.process import vast
from tests.support.samples import CASES

pytestmark = pytest.mark.large_on_gpu


def kernels(target, operator, arguments):
    return target.plan_in_place(operator, arguments).candidates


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


def test_a_latent_cache_of_9_gib(target):
    for fp8 in (False, True):
        write_and_read_far_latents(target, fp8)


def write_and_read_far_latents(target, fp8):
    """The blocks of a small cache are spread evenly over the large one."""
    dtype = target.fp8 if fp8 else BF16
    cache = vast(((9 << 30) // (16 * 576 * dtype.itemsize), 16, 576), dtype)
    read = mla_call(target.fp8_type, kv_lens=[100, 70], fp8=fp8)
    for call in (read, *(build(target.fp8_type, 40, fp8=fp8) for build in (write_mla_call, prepare_call))):
        step = (len(cache) - 1) // (len(call["cache"]) - 1)
        blocks = cache[::step]
        if call is read:
            far = {"cache": cache, "block_table": call["block_table"] * step}
        else:
            far = {"cache": cache, "slots": call["slots"] // 16 * 16 * step + call["slots"] % 16}
        for kernel in kernels(target, call.operator, call.arguments | far):
            bits(blocks).copy_(bits(call["cache"]))
            arguments = Mirror(target.device)(call.arguments)
            target.launch(call.operator, arguments | far, kernel)
            assert faults(call, arguments | {"cache": blocks}) == [], kernel


def faults(call, arguments):
    """Judge the outputs, which are now those in `arguments`."""
    names = {id(tensor): name for name, tensor in call.tensors().items()}
    return [fault for e in call.expectations if (fault := e.fault(arguments[names[id(e.tensor)]]))]


def run_with_experts(target, call, far):
    for kernel in kernels(target, tenon.moe, call.arguments | far):
        out = target.launch(tenon.moe, call.arguments | far | {"out": placed(call["out"])}, kernel)
        assert faults(target.as_judged(call, kernel), {"out": out}) == [], kernel


def test_experts_far_apart(target):
    """They are 3 GiB apart, so the last is past 2^32 bytes and 2^32 elements."""
    memory = vast(((9 << 30) + (1 << 20),), torch.uint8)
    for scheme in ("none", "block", "mxfp4"):
        call, far = moe_call(target.fp8_type, tokens=2, top_k=4, scheme=scheme, exact=True), {}
        for name, start in (("w1", 0), ("w2", 1 << 19)):
            near = call[name].weight.view(torch.uint8)
            weight = memory.as_strided(near.shape, (3 << 30, near.shape[2], 1), start).copy_(near)
            far[name] = call[name]._replace(weight=weight.view(call[name].weight.dtype))
        run_with_experts(target, call, far)


@pytest.mark.large
def test_contiguous_experts_of_8_gib(target):
    """Four experts are spread evenly over 541, of 16 MiB in w1 and 8 MiB in w2."""
    shapes, step = {"tokens": 40, "size": (4096, 2048), "scheme": "block", "exact": True}, 180
    for shuffled in (False, True):
        call = moe_call(target.fp8_type, shuffled=shuffled, **shapes)
        run_with_experts(
            target, call, {"ids": call["ids"] * step} | {w: spread_out(call[w], step) for w in ("w1", "w2")}
        )


def spread_out(near, step):
    weight = vast(((len(near.weight) - 1) * step + 1, *near.weight.shape[1:]), near.weight.dtype)
    bits(weight)[::step] = bits(near.weight)
    return Experts(weight, near.scales.repeat_interleave(step, 0)[: len(weight)])


def test_rows_far_apart(target):
    """They are 192 MiB apart."""
    columns = vast((FAR_ROWS, 96 << 20), BF16)[:, :2048].split(512, -1)
    for cases in CASES.values():
        if cases.far_apart:
            settings, names = cases.far_apart
            run_far_apart(target, cases.call(target.fp8_type, **settings).settled(), names, columns)


def test_quantised_rows_far_apart(target):
    memory = vast((FAR_ROWS, 192 << 20), torch.uint8)
    x, out = memory[:, :512].view(BF16), memory[:, 512 : 512 + 2 * FAR_ROWS].view(BF16)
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
        assert faults(target.as_judged(call, kernel), arguments) == [], kernel
