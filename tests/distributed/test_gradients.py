"""Queries and results cross between ranks as bytes, which autograd does not follow."""

import pytest
import torch
import torch.distributed as dist

from tenon import distributed


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_the_result_does_not_pass_for_a_constant():
    q, cache = torch.randn(1, 2, 48).bfloat16().requires_grad_(), torch.randn(1, 16, 48).bfloat16()
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([5], dtype=torch.int32)
    shard = distributed.own_shard(lengths)
    out = distributed.mla_attention(q[..., :32], q[..., 32:], cache, table, lengths, scale=1.0, shard=shard)
    with pytest.raises(RuntimeError, match="autograd needs its gradient"):
        (q[..., :32] + out).sum().backward()
