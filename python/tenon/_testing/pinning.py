"""Makes a stock mixture-of-experts model choose the experts that Tenon chose, so that logits can be compared.

Where two experts' scores nearly tie, rounding decides between them, and that token's output changes far more
than rounding explains. So only the choice is pinned: the stock router still computes its own scores and
weights, and `Pinned` notes how much worse than its own best each forced choice was.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import tenon


@contextmanager
def recorded_choices() -> Iterator[list[Tensor]]:
    """Yield a list that gets the ids [T, k] of each `tenon.route`. Checking indices rules out CUDA graphs."""
    choices: list[Tensor] = []
    route = tenon.route

    def recording(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, ids = route(*args, **kwargs)
        choices.append(ids.long())
        return weights, ids

    with mock.patch.object(tenon, "route", recording), tenon.check_indices():
        yield choices


class Pinned(TorchFunctionMode):
    """Answers each router's `torch.topk` with the next of `choices`. A row of -1 is left to the router.

    For each pinned token, `scores` gets those of its experts, and `regrets` what they fall short of the best
    ones by: 0 where the router agrees.
    """

    def __init__(self, choices: Iterable[Tensor], experts: int) -> None:
        super().__init__()
        self._choices, self._experts = iter(choices), experts
        self._groups: tuple[Tensor, Tensor] | None = None
        self.regrets: list[Tensor] = []
        self.scores: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        best = function(*args, **(kwargs or {}))
        if function is not torch.topk:
            return best
        scores, ids = args[0], next(self._choices)
        if scores.shape[1] < self._experts:
            self._choices = itertools.chain([ids], self._choices)
            return self._keep_groups(scores, ids, best.values)
        pinned = ids[:, 0] >= 0
        ids = torch.where(pinned[:, None], ids, best.indices)
        values = scores.gather(1, ids)
        regret = _shortfall(values, best.values)
        if self._groups is not None:
            # Had its groups tied, Tenon may never have seen an expert that is better here.
            group_regret, margin = self._groups
            regret = torch.maximum(group_regret, torch.minimum(regret, margin))
            self._groups = None
        self.regrets.append(regret[pinned])
        self.scores.append(values[pinned].float())
        return values, ids

    def _keep_groups(self, scores: Tensor, ids: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the groups of the pinned experts, and fill up with the best of the rest."""
        groups, kept = scores.shape[1], best.shape[1]
        holders = ids.div(self._experts // groups, rounding_mode="floor")
        needed = (holders[..., None] == torch.arange(groups, device=ids.device)).any(1)
        chosen = scores.masked_fill(needed, torch.inf).topk(kept).indices
        values, ranked = scores.gather(1, chosen), scores.sort(descending=True).values
        margin = torch.full_like(ranked[:, 0], torch.inf)
        if kept < groups:
            margin = ranked[:, kept - 1] - ranked[:, kept]
        self._groups = _shortfall(values, best), margin
        return values, chosen


def near_tie(exact: Pinned, stock: Pinned) -> float:
    """Return the largest gap that rounding can close: twice the most that it moved one of stock's scores."""
    return 2 * float((torch.cat(exact.scores) - torch.cat(stock.scores)).abs().max())


def _shortfall(values: Tensor, best: Tensor) -> Tensor:
    return (best.float().sort().values - values.float().sort().values).sum(1)
