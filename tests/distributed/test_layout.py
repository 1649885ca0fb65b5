"""Where a rank keeps its tokens, against dealing them out one by one."""

import itertools

import pytest
import torch

from tenon import Shard
from tenon.distributed import local_lens, local_slots


@pytest.mark.parametrize(("ranks", "interleave"), [(1, 1), (2, 1), (3, 5), (8, 1), (8, 4), (2, 64)])
@pytest.mark.parametrize("page", [1, 16])
def test_lengths_and_slots(ranks, interleave, page):
    count = 150
    turns = itertools.cycle([rank for rank in range(ranks) for _ in range(interleave)])
    owners = list(itertools.islice(turns, count))
    positions = torch.arange(count, dtype=torch.int32)
    for rank in range(ranks):
        shard = Shard(rank, ranks, interleave=interleave)
        lens = local_lens(positions, shard)
        assert lens.dtype == torch.int32
        assert lens.tolist() == [owners[:length].count(rank) for length in range(count)]

        pages = -(-owners.count(rank) // page)  # The table has no column to spare.
        table = torch.randperm(2 * pages).int().view(2, pages)
        free = (entry * page + offset for entry in table[1].tolist() for offset in range(page))
        slots = local_slots(positions, torch.ones_like(positions), table, page, shard)
        assert slots.dtype == torch.int64
        assert slots.tolist() == [next(free) if owner == rank else -1 for owner in owners]


def test_a_token_without_a_place_is_skipped():
    table = torch.tensor([[2**30, -1]], dtype=torch.int32)
    positions, sequences = torch.tensor([2, -2, 8, 16, 2, 2]), torch.tensor([0, 0, 0, 0, -1, 1])
    assert local_slots(positions, sequences, table, 4, Shard(0, 2)).tolist() == [2**32 + 1] + [-1] * 5
    assert local_slots(positions, sequences, table[:, :0], 4, Shard(0, 2)).tolist() == [-1] * 6


def test_bad_input_is_refused():
    one, table = torch.tensor([1]), torch.tensor([[0]])
    for shard in (Shard(2, 2), Shard(-1, 2), Shard(0, 2, interleave=0)):
        with pytest.raises(ValueError, match="local_lens: shard is rank"):
            local_lens(one, shard)
    with pytest.raises(ValueError, match=r"positions is torch\.float32"):
        local_slots(one.float(), one, table, 4, Shard(0, 2))
    with pytest.raises(ValueError, match=r"expected \[T\], \[T\] and \[B, pages\]"):
        local_slots(one, one, one, 4, Shard(0, 2))
    with pytest.raises(ValueError, match="page_size is 0"):
        local_slots(one, one, table, 0, Shard(0, 2))
