"""Each token's sequence and number of keys, since sparse attention treats every token as a row of its own."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata


class Tokens(NamedTuple):
    """Both are int32 [T]. A token of padding has no keys."""

    sequences: Tensor
    ends: Tensor


class TokenMap:
    """Its results stay in place from step to step, so a captured graph sees each step's values."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        most = config.scheduler_config.max_num_batched_tokens
        self._numbers = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._sequences, self._ends = torch.zeros(2, most, dtype=torch.int32, device=device)

    def __call__(self, batch: CommonAttentionMetadata) -> Tokens:
        count, lengths = batch.num_actual_tokens, batch.seq_lens
        if batch.max_query_len == 1 and count == len(lengths):
            return Tokens(self._numbers[:count], lengths)
        through, stops = self._numbers[1 : count + 1], batch.query_start_loc[1:]
        sequences, ends = self._sequences[:count], self._ends[:count]
        torch.searchsorted(stops[:-1], through, out_int32=True, out=sequences)
        torch.mul((lengths - stops)[sequences] + through, through <= stops[-1], out=ends)
        return Tokens(sequences, ends.clamp_(min=0))
