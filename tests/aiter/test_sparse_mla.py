"""Sparse MLA over ragged lists of slots."""

import pytest
import torch

from tenon import aiter, reference
from tenon._testing.memory import BF16, int32, normal
from tenon.aiter.ops.triton.attention import sparse_mla
from tenon.aiter.ops.triton.attention.sparse_mla import sparse_mla_fwd
from tests.aiter.forms import assert_near, chosen_slots, scaled_latents

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("kind", "holes"),
    [("scaled", False), ("scaled", True), ("bf16", False), ("bf16", True), ("fp8", False), ("padded", False)],
)
def test_each_cache(monkeypatch, kind, holes):
    monkeypatch.setattr(sparse_mla, "_TOKENS_AT_A_TIME", 3)
    q, (table, *lists), options = normal((4, 3, 576)), chosen_slots([9, 0, 20, 1], holes), {}
    if kind == "scaled":
        cache = scaled_latents()
        given = cache.view(torch.uint8)
    elif kind == "padded":
        cache = given = normal((3, 17, 576))[:, :16]
    else:
        cache = normal((3, 16, 576), BF16 if kind == "bf16" else aiter.dtypes.fp8)
        given, options = cache.view(-1, 1, 1, 576), {"kv_scale": torch.tensor(0.5)}
        cache = cache if kind == "bf16" else cache.to(BF16) * 0.5
    expected_lse = torch.empty(3, 4, dtype=torch.float64)
    expected = reference.sparse_mla_attention(*q.split(512, 2), cache, table, scale=0.05, lse=expected_lse)
    out, lse = sparse_mla_fwd(q, given, *lists, 0.05, has_invalid=holes, return_lse=True, **options)
    assert_near(out, expected, 2**-6)
    assert_near(lse.T, expected_lse, 2**-7)

    wide = torch.ones_like(q)
    assert sparse_mla_fwd(q, given, *lists, 0.05, has_invalid=holes, out=wide, **options)[1] is None
    assert torch.equal(wide[..., :512], out) and (wide[..., 512:] == 1).all()


def test_what_it_refuses():
    q, cache, lists = normal((1, 2, 576)), normal((4, 1, 576), aiter.dtypes.fp8), (int32([0, 1]), int32([2]))
    with pytest.raises(NotImplementedError, match="attn_sink is a tensor"):
        sparse_mla_fwd(q, cache, *lists, 1.0, attn_sink=torch.zeros(2))
    with pytest.raises(NotImplementedError, match="has_invalid for a plain fp8 cache"):
        sparse_mla_fwd(q, cache, *lists, 1.0, has_invalid=True)
    with pytest.raises(ValueError, match=r"expected \[T, H, 512\]"):
        sparse_mla_fwd(q, cache, *lists, 1.0, kv_lora_rank=448)
    with pytest.raises(ValueError, match=r"out has shape \[1, 2, 64\]"):
        sparse_mla_fwd(q, cache, *lists, 1.0, out=normal((1, 2, 64)))
