"""Holds a mask to its past: padding was never stored, and stored tokens cannot be hidden.

`counts` [columns + 1, batch] are those of `Sequences`. No mask means one without padding.
"""

import torch
from torch import Tensor


def reading_waits(device: torch.device) -> bool:
    """Say whether the host would have to wait for a value that is computed there."""
    return device.type != "cpu"


def _differs(mask: Tensor | None, counts: Tensor) -> Tensor:
    columns = len(counts) - 1
    if mask is None:
        return (counts[-1] != columns).any()
    return (mask[:, :columns].bool() != counts.diff(dim=0).T).any()


def check_past(mask: Tensor | None, counts: Tensor) -> None:
    """Raise ValueError unless the mask repeats the cached columns."""
    if len(counts) > 1 and _differs(mask, counts if mask is None else counts.to(mask.device)):
        fault = "is missing, which changes the padding" if mask is None else "changes"
        raise ValueError(
            f"forward: attention_mask {fault} in the {len(counts) - 1} columns already cached, "
            "expected the values that they were cached with"
        )


class Alarm:
    """`check_past` without waiting: the device spoils the step's output, and the host hears of it later."""

    def __init__(self, device: torch.device) -> None:
        self._tripped = torch.zeros((), dtype=torch.bool, device=device)
        self._heard = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")

    def guard(self, output: Tensor, mask: Tensor | None, counts: Tensor) -> None:
        """Fill this output and every later one with NaN, unless the mask repeats the cached columns."""
        self._tripped.logical_or_(_differs(mask, counts))
        output.masked_fill_(self._tripped, torch.nan)
        self._heard.copy_(self._tripped, non_blocking=True)

    def check(self) -> None:
        """Raise ValueError if word of a change has arrived."""
        if self._heard:
            raise ValueError(
                "forward: attention_mask changed in columns already cached, and this cache has given NaN "
                "since, expected the values that they were cached with"
            )
