"""Decode steps as CUDA graphs."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tenon import _control
from tenon.transformers._pages import PAGE, Pool

_NARROWEST_TABLE = 4096 // PAGE  # A graph serves contexts to 4,096 tokens, the next to 8,192, and so on.
_MOST_GRAPHS = 16


class Tokens(NamedTuple):
    """A decode step's input: one token for each of B sequences."""

    hidden: Tensor  # [B, hidden]
    angles: Tensor  # [B, pairs]; fp32
    real: Tensor  # [B, 1]; zero for padding
    counts: Tensor  # [B]; the tokens already in each sequence


Outputs = tuple[Tensor, Tensor]
Decode = Callable[[Tokens, Tensor], Outputs]  # Takes the tokens and the block table.


def usable(device: torch.device) -> bool:
    """Say whether to decode by graph. A replay would ignore `tenon.force` and `tenon.check_indices`."""
    return device.type == "cuda" and not _control.is_steered()


def capture(work: Callable[[], Outputs], device: torch.device) -> tuple[Callable[[], None], Outputs]:
    """Record `work` without running it. Return a function that replays it, and the tensors it fills."""
    graph = torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    gc.disable()  # Collecting some other dead graph during a capture would invalidate the capture.
    try:
        # A capture makes tensors for the random generator that all later graphs write to, in any mode.
        with (
            torch.cuda.device(device),
            torch.inference_mode(False),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            outputs = work()
    finally:
        if collecting:
            gc.enable()
    return graph.replay, outputs


class _Graph:
    """A captured step, and the tensors that it reads."""

    def __init__(self, decode: Decode, tokens: Tokens, block_table: Tensor, width: int) -> None:
        hidden, angles, real, counts = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tokens)
        self._tokens = Tokens(hidden, angles, real.bool(), counts)
        self._table = block_table.new_zeros((block_table.shape[0], width))
        self._table_source: Tensor | None = None
        # Kernels load on first use, which must not happen in a capture. The replay writes the same slots.
        self._load(tokens, block_table)
        decode(self._tokens, self._table)
        self._replay, self._outputs = capture(lambda: decode(self._tokens, self._table), hidden.device)

    def __call__(self, tokens: Tokens, block_table: Tensor) -> Outputs:
        self._load(tokens, block_table)
        self._replay()
        return self._outputs

    def _load(self, tokens: Tokens, block_table: Tensor) -> None:
        for target, source in zip(self._tokens, tokens, strict=True):
            target.copy_(source)
        if block_table is not self._table_source:
            self._table[:, : block_table.shape[1]] = block_table
            self._table_source = block_table


class Graphs:
    """One model's graphs. They hold the pool's addresses but nothing of any one cache."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._moves = pool.moves
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def run(self, decode: Decode, tokens: Tokens, block_table: Tensor) -> Outputs:
        """Return `decode(tokens, block_table)`, in tensors that the next run overwrites."""
        if self._moves != self._pool.moves:
            self._graphs.clear()
            self._moves = self._pool.moves
        batch, pages = block_table.shape
        width = max(_NARROWEST_TABLE, 1 << (pages - 1).bit_length())
        graph = self._graphs.pop((batch, width), None)
        if graph is None:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]  # The least recently used.
            graph = _Graph(decode, tokens, block_table, width)
        self._graphs[batch, width] = graph
        self._pool.captured = True
        return graph(tokens, block_table)
