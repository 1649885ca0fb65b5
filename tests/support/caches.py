"""Builds paged caches in every layout, and says what writing to one must do."""

import math

import torch

from tenon import KvCache, reference
from tenon.reference._cache import by_token
from tests.support.judge import ROUNDOFF, Near
from tests.support.memory import Mirror, poisoned, scalar

# "packed" is vLLM's cache: K and V are the two parts of one tensor's last axis.
LAYOUTS = ("nhd", "hnd", "packed", "classic", "shuffled")


def empty_cache(layout, dtype, *, blocks, page, heads, size, v_size=None, scales=None, **placement):
    """Return a cache full of NaN. `scales` is None, "scalar", "token", "token_by_head", or a pair of them."""
    v_size, x = v_size or size, 16 // dtype.itemsize
    if layout == "packed":
        layout = "hnd"
        k, v = poisoned((blocks, heads, page, size + v_size), dtype, **placement).split([size, v_size], -1)
    else:
        shapes = {
            "nhd": [(page, heads, size), (page, heads, v_size)],
            "hnd": [(heads, page, size), (heads, page, v_size)],
            "classic": [(heads, size // x, page, x), (heads, v_size, page)],
            "shuffled": [(heads, size // x, page, x), (heads, page // x, v_size, x)],
        }
        k, v = (poisoned((blocks, *shape), dtype, **placement) for shape in shapes[layout])

    def scale(kind, value):
        match kind:
            case "scalar":
                return scalar(value)
            case "token":
                return poisoned((blocks, heads, page), torch.float32)
            case "token_by_head":
                return poisoned((heads, blocks, page), torch.float32).transpose(0, 1)
        assert kind is None

    k_kind, v_kind = scales if isinstance(scales, tuple) else (scales, scales)
    return KvCache(k, v, layout, scale(k_kind, 0.037), scale(v_kind, 0.021))


def _expect_side(side, page, slots, rows, slack, scale, computed_scale):
    """`side` is k or v from `by_token`, and `computed_scale` is the reference's copy of `scale`."""
    blocks = len(side)
    [live] = torch.where((slots >= 0) & (slots < blocks * page))

    def spread(values):
        """Put values [T, heads, D] at their slots, and NaN at the rest."""
        result = torch.full((blocks * page, *values.shape[1:]), math.nan, dtype=torch.float64)
        result[slots[live]] = values[live].double()
        return result

    value, slack = spread(rows), spread(torch.zeros(rows.shape) + slack)
    if scale is not None and scale.dim() == 3:
        divisor = computed_scale.transpose(1, 2).flatten(0, 1)[..., None].double()
        # A doubtful element may be the largest, and then it moves the scale.
        drift = 4 * ROUNDOFF + slack.amax(-1, keepdim=True) / torch.finfo(side.dtype).max / divisor
        shape = (blocks, page, -1)
        yield Near(scale.transpose(1, 2), divisor.view(shape), (divisor * drift).view(shape))
        value, slack = value / divisor, (slack + (drift + 4 * ROUNDOFF) * value.abs()) / divisor
    elif scale is not None:
        value, slack = value / scale, (slack + 4 * ROUNDOFF * value.abs()) / scale
    yield Near(side, value.view(side.shape), slack.view(side.shape))


def expect_written(cache, slots, k, v, k_slack=0.0):
    """Expectations for a cache that gets k (known to within `k_slack`) and v. Other slots must not change."""
    written = Mirror(cache.k.device)(cache)
    reference.write_cache(k, v, written, slots)
    k_side, v_side = by_token(cache)
    page = k_side.shape[1]
    yield from _expect_side(k_side, page, slots, k, k_slack, cache.k_scale, written.k_scale)
    yield from _expect_side(v_side, page, slots, v, 0.0, cache.v_scale, written.v_scale)
