"""The cache key, and the reasoning about views that the pass rests on."""

import itertools
import pickle

import torch

from tenon.fusion import FusionPass
from tenon.fusion._region import Region


def test_the_cache_key_does_not_depend_on_what_was_fused():
    used = FusionPass()
    used.counts["rope_cache"] += 1
    assert pickle.loads(pickle.dumps(used)).uuid() == FusionPass().uuid()


def views_of_a_matrix():
    """Each element of the matrix holds its own address."""
    matrix = torch.arange(48).view(4, 12)
    blocks = [matrix[rows, columns] for rows in (slice(4), slice(1, 3), slice(3, 4)) for columns in COLUMNS]
    straddling = matrix.flatten()[10:46].view(3, 12)[:, :4]
    return [
        *blocks,
        *(block.unflatten(1, (2, -1)) for block in blocks),
        matrix.T,
        matrix.flatten(),
        straddling,
    ]


COLUMNS = (slice(12), slice(4), slice(4, 8), slice(2, 6), slice(8, 12), slice(0, 12, 2))


def test_regions_agree_with_the_elements_that_they_cover():
    for a, b in itertools.product(views_of_a_matrix(), repeat=2):
        mine, theirs = a.flatten().tolist(), b.flatten().tolist()
        assert Region.of(a).matches(Region.of(b)) == (mine == theirs)
        assert not Region.of(a).avoids(Region.of(b)) or set(mine).isdisjoint(theirs)


def test_a_reshape_is_allowed_exactly_when_it_is_a_view():
    for a, b in itertools.product(views_of_a_matrix(), repeat=2):
        if a.numel() == b.numel():
            is_view = a.reshape(b.shape).data_ptr() == a.data_ptr()
            assert Region.of(a).reshapes_to(b.shape) == is_view
