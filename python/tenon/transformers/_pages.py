"""The paged KV cache: a model's pool of pages, and the batches of sequences that borrow them."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from tenon.transformers._padding import Alarm

PAGE = 64  # Tokens in a page.
_FIRST_BLOCKS = 16
_SMALL_POOL = 1 << 30  # Bytes that are not worth capturing the graphs again for

Shapes = Sequence[Sequence[tuple[int, ...]]]  # What each layer caches for a token


class Pool:
    """All of one model's pages. Its caches share them, so one CUDA graph serves any cache.

    `layers[i]` holds layer i's tensors [blocks, PAGE, ...]. Resizing moves them and counts up `moves`.
    Take a `turn` to use them. A page is in use just while a live batch lists it, so no interruption can
    leak one. A `transient` pool serves one pass, whose layers overwrite each other's tensors.
    """

    def __init__(self, shapes: Shapes, like: Tensor, transient: bool = False) -> None:
        self.shapes, self.dtype, self.device = shapes, like.dtype, like.device
        owners = [shapes.index(layer) if transient else index for index, layer in enumerate(shapes)]
        self._tensors = {i: [like.new_empty((0, PAGE, *shape)) for shape in shapes[i]] for i in owners}
        self.layers = [self._tensors[owner] for owner in owners]
        self.blocks = 0
        self.moves = 0
        self.captured = False  # Whether a graph holds the present addresses
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        self._batches: weakref.WeakSet[Sequences] = weakref.WeakSet()
        self._free: list[int] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Exclude other threads, and queue this one's work behind what is still running on another stream."""
        with self._lock:
            stream = _current_stream(self.device)
            if stream is not None and self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def join(self, batch: "Sequences") -> None:
        """Let a batch take pages, until it leaves or dies."""
        with self._lock:
            self._batches.add(batch)
            weakref.finalize(batch, self._trim).atexit = False

    def leave(self, batch: "Sequences") -> None:
        """Forget a batch that will take no more pages."""
        with self._lock:
            self._batches.discard(batch)
            self._trim()

    def take(self, count: int) -> list[int]:
        """Return `count` unused pages, which a batch must list before the next call."""
        if count > len(self._free):
            used = {page for batch in self._batches for row in batch.pages for page in row}
            self._free = [page for page in reversed(range(self.blocks)) if page not in used]
        if (missing := count - len(self._free)) > 0:
            self._resize(max(self.blocks + missing, self.blocks * 3 // 2, _FIRST_BLOCKS))
        return [self._free.pop() for _ in range(count)]

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy the contents of pages, in every layer."""
        if sources:
            source, target = torch.tensor([sources, targets], device=self.device)
            for layer in self.layers:
                for tensor in layer:
                    tensor[target] = tensor[source]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _trim(self) -> None:
        """Free the memory if no batch is left, unless it is worth keeping for the graphs that hold it.

        A finaliser calls this at any moment, even inside compiled code, and it must not wait.
        """
        if not self._lock.acquire(blocking=False):
            return
        try:
            if list(self._batches):
                return
            size = sum(tensor.nbytes for layer in self._tensors.values() for tensor in layer)
            mostly_unused = 4 * len(self._free) > 3 * self.blocks
            if self.captured and (size <= _SMALL_POOL or not mostly_unused):
                self._free = list(reversed(range(self.blocks)))
            elif size:
                self._resize(0)
        finally:
            self._lock.release()

    @torch.inference_mode()
    def _resize(self, blocks: int) -> None:
        kept = min(self.blocks, blocks)
        self.moves, self.captured, self.blocks, self._free = self.moves + 1, False, kept, self._free[:kept]
        for layer in self._tensors.values():  # One tensor at a time, so that old and new pools never coexist.
            for index, old in enumerate(layer):
                new = old.new_empty((blocks, *old.shape[1:]))
                new[:kept] = old[:kept]
                if old.is_cuda and self._stream is not None:
                    old.record_stream(self._stream)
                layer[index] = new
        self.blocks, self._free = blocks, [*reversed(range(kept, blocks)), *self._free]


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Sequences:
    """The cached tokens of one batch, in the model's first `depth` layers.

    transformers sees a rectangle of `columns` columns, padding included; only real tokens are stored.
    `counts[c, b]` is the number of real tokens in row b's first c columns. It lives on the device, so a
    decode step can follow the attention mask without the host reading it. The host knows only a lower
    bound of each row's padding, which is enough to give the row its pages.
    """

    def __init__(self, pool: Pool, batch: int, depth: int) -> None:
        self.pool, self.depth = pool, depth
        self.columns = 0
        self.pages: list[list[int]] = [[] for _ in range(batch)]
        self.masked = False  # Whether any column came with a mask
        self.alarm: Alarm | None = None
        self._padding = [0] * batch
        self._room = 0  # Up to this many columns need no new page, and no new block table.
        self.counts = torch.zeros((1, batch), dtype=torch.int64, device=pool.device)
        self.block_table = torch.zeros((batch, 0), dtype=torch.int32, device=pool.device)
        pool.join(self)

    @property
    def batch(self) -> int:
        return len(self.pages)

    @property
    def past_counts(self) -> Tensor:
        return self.counts[: self.columns + 1]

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
            max(0, -(-length // PAGE) - len(row)) for length, row in zip(lengths, self.pages, strict=True)
        ]
        fresh = iter(self.pool.take(sum(missing)))
        for row, count in zip(self.pages, missing, strict=True):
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

    @torch.inference_mode()
    def crop(self, columns: int) -> None:
        """Keep only the first `columns` columns, and the pages that they may need. At 0 the batch is over."""
        if (dropped := self.columns - columns) <= 0:
            return
        with self.pool.turn():
            padding = [max(0, padding - dropped) for padding in self._padding]
            pages = [row[: -(-(columns - pad) // PAGE)] for row, pad in zip(self.pages, padding, strict=True)]
            self.columns, self._padding, self.pages, self._room = columns, padding, pages, 0
            if columns == 0:
                self.pool.leave(self)

    @torch.inference_mode()
    def select(self, rows: list[int]) -> None:
        """Make the batch these rows of itself. A row's first use keeps its pages; repeats get copies."""
        with self.pool.turn():
            first_use = {row: index for index, row in reversed(list(enumerate(rows)))}
            repeats = [row for index, row in enumerate(rows) if first_use[row] != index]
            copies = iter(self._copy_rows(repeats))
            pages = [self.pages[row] if first_use[row] == i else next(copies) for i, row in enumerate(rows)]
            padding, counts = [self._padding[row] for row in rows], self.counts[:, rows]
            self.pages, self._padding, self.counts, self._room = pages, padding, counts, 0

    @torch.inference_mode()
    def __deepcopy__(self, _memo: object) -> "Sequences":
        with self.pool.turn():
            twin = Sequences(self.pool, self.batch, self.depth)
            twin.pages = self._copy_rows(range(self.batch))
            twin.columns, twin.counts, twin._padding = self.columns, self.counts.clone(), list(self._padding)
            twin.masked = self.masked
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Tenon's paged cache lives in its model's memory and cannot be saved; use copy.deepcopy"
        )

    def _copy_rows(self, rows: Sequence[int]) -> list[list[int]]:
        sources = [page for row in rows for page in self.pages[row]]
        targets = self.pool.take(len(sources))
        self.pool.copy(sources, targets)
        fresh = iter(targets)
        return [[next(fresh) for _ in self.pages[row]] for row in rows]

    def _publish(self) -> None:
        """Rebuild the block table. It is always a new tensor, by which a graph knows to copy it again."""
        width = max(1, *map(len, self.pages))
        rows = [pages + [0] * (width - len(pages)) for pages in self.pages]
        table = torch.tensor(rows, dtype=torch.int32, device="cpu")
        self.block_table = table.to(self.pool.device, non_blocking=True)
        self._measure_room()

    def _measure_room(self) -> None:
        self._room = min(len(row) * PAGE + pad for row, pad in zip(self.pages, self._padding, strict=True))


def slots_of(pages: Tensor, offsets: Tensor) -> Tensor:
    """Return the cache slots of the tokens at `offsets` (int64) in their sequences, given their pages."""
    return torch.add(offsets % PAGE, pages, alpha=PAGE)
