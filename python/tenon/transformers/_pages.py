"""The paged KV cache: a model's pool of pages, and the batches of sequences that borrow them."""

import threading
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

PAGE = 64  # Tokens in a page.
_FIRST_BLOCKS = 16


class Pool:
    """All of one model's pages. Its caches share them, so one CUDA graph serves any cache.

    `layers[i]` holds layer i's tensors [blocks, PAGE, ...]. Growing moves them and counts up `moves`.
    Hold `lock` while using them.
    """

    def __init__(self, shapes: Sequence[Sequence[tuple[int, ...]]], like: Tensor) -> None:
        self.layers = [[like.new_empty((0, PAGE, *shape)) for shape in layer] for layer in shapes]
        self.device = like.device
        self.lock = threading.RLock()
        self.blocks = 0
        self.moves = 0
        self._free: list[int] = []

    def take(self, count: int) -> list[int]:
        """Return `count` unused pages, growing the pool if it has too few."""
        if (missing := count - len(self._free)) > 0:
            self._grow(max(self.blocks + missing, self.blocks * 3 // 2, _FIRST_BLOCKS))
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        """Make pages available again. Finalisers call this at any moment, so it takes no lock."""
        self._free.extend(pages[::-1])

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy the contents of pages, in every layer."""
        if sources:
            source, target = torch.tensor([sources, targets], device=self.device)
            for layer in self.layers:
                for tensor in layer:
                    tensor[target] = tensor[source]

    def _grow(self, blocks: int) -> None:
        self.moves += 1
        for layer in self.layers:  # One tensor at a time, so that the old and new pools never coexist.
            for index, old in enumerate(layer):
                new = old.new_empty((blocks, *old.shape[1:]))
                new[: self.blocks] = old[: self.blocks]
                layer[index] = new
        self._free[:0] = range(blocks - 1, self.blocks - 1, -1)
        self.blocks = blocks


class Sequences:
    """The cached tokens of one batch.

    transformers sees a rectangle of `columns` columns, padding included; only real tokens are stored.
    `counts[c, b]` is the number of real tokens in row b's first c columns. It lives on the device, so a
    decode step can follow the attention mask without the host reading it. The host knows only a lower
    bound of each row's padding, which is enough to give the row its pages.
    """

    def __init__(self, pool: Pool, batch: int) -> None:
        self.pool = pool
        self.columns = 0
        self._pages: list[list[int]] = [[] for _ in range(batch)]
        self._padding = [0] * batch
        self._room = 0  # Up to this many columns need no new page.
        self.counts = torch.zeros((1, batch), dtype=torch.int64, device=pool.device)
        self.block_table = torch.zeros((batch, 0), dtype=torch.int32, device=pool.device)

    def __del__(self) -> None:
        for pages in self._pages:
            self.pool.give_back(pages)

    @property
    def batch(self) -> int:
        return len(self._pages)

    def reserve(self, new_columns: int, lengths: list[int] | None = None) -> None:
        """Make room for more columns. `lengths`, if known, are the rows' real tokens after them."""
        columns = self.columns + new_columns
        if columns >= self.counts.shape[0]:
            counts = self.counts.new_empty((2 * columns, self.batch))
            counts[: self.columns + 1] = self.counts[: self.columns + 1]
            self.counts = counts
        if lengths is None:
            if columns <= self._room:
                return
            lengths = [columns - padding for padding in self._padding]
        missing = [
            max(0, -(-length // PAGE) - len(row)) for length, row in zip(lengths, self._pages, strict=True)
        ]
        fresh = iter(self.pool.take(sum(missing)))
        for row, count in zip(self._pages, missing, strict=True):
            row.extend(next(fresh) for _ in range(count))
        self._publish()

    def commit(self, counts: Tensor, lengths: list[int] | None = None) -> None:
        """Count in reserved columns that are now written, given their `counts` [new columns, batch]."""
        first = self.columns + 1
        self.counts[first : first + counts.shape[0]] = counts
        self.columns += counts.shape[0]
        if lengths is not None:
            self._padding = [self.columns - length for length in lengths]
            self._measure_room()

    def crop(self, columns: int) -> None:
        """Keep only the first `columns` columns."""
        if (dropped := self.columns - columns) > 0:
            self.columns = columns
            self._padding = [max(0, padding - dropped) for padding in self._padding]
            self._measure_room()

    @torch.inference_mode()
    def select(self, rows: list[int]) -> None:
        """Make the batch these rows of itself. A row's first use keeps its pages; repeats get copies."""
        with self.pool.lock:
            first_use = {row: index for index, row in reversed(list(enumerate(rows)))}
            repeats = [row for index, row in enumerate(rows) if first_use[row] != index]
            copies = iter(self._copy_rows(repeats))
            old = self._pages
            self._pages = [old[row] if first_use[row] == i else next(copies) for i, row in enumerate(rows)]
            for row in set(range(len(old))) - set(rows):
                self.pool.give_back(old[row])
            self._padding = [self._padding[row] for row in rows]
            self.counts = self.counts[:, rows]
            self._publish()

    @torch.inference_mode()
    def __deepcopy__(self, _memo: object) -> "Sequences":
        with self.pool.lock:
            twin = Sequences(self.pool, self.batch)
            twin._pages = self._copy_rows(range(self.batch))
            twin.columns, twin.counts, twin._padding = self.columns, self.counts.clone(), list(self._padding)
            twin._publish()
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Tenon's paged cache lives in its model's memory and cannot be saved; use copy.deepcopy"
        )

    def _copy_rows(self, rows: Sequence[int]) -> list[list[int]]:
        sources = [page for row in rows for page in self._pages[row]]
        targets = self.pool.take(len(sources))
        self.pool.copy(sources, targets)
        fresh = iter(targets)
        return [[next(fresh) for _ in self._pages[row]] for row in rows]

    def _publish(self) -> None:
        """Rebuild the block table. It is always a new tensor, by which a graph knows to copy it again."""
        width = max(1, *map(len, self._pages))
        rows = [pages + [0] * (width - len(pages)) for pages in self._pages]
        table = torch.tensor(rows, dtype=torch.int32, device="cpu")
        self.block_table = table.to(self.pool.device, non_blocking=True)
        self._measure_room()

    def _measure_room(self) -> None:
        self._room = min(len(row) * PAGE + pad for row, pad in zip(self._pages, self._padding, strict=True))


def slots_of(pages: Tensor, offsets: Tensor) -> Tensor:
    """Return the cache slots of the tokens at `offsets` (int64) in their sequences, given their pages."""
    return torch.add(offsets % PAGE, pages, alpha=PAGE)
