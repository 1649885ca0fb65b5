"""Draws the inputs of one case, and runs its operator. The same case gets the same inputs on every device."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

import tenon
from tenon._check.layers import Rope, StepName
from tenon._checkpoint.formats import Format
from tenon._control import backend_of
from tenon._limits import BLOCK, MXFP4_GROUP
from tenon.reference._quant import LARGEST_CODE, encode

PAGE = 64

# A large tensor repeats this many values. The number is prime, so no two rows are alike.
_POOL = 1_048_573
_POSITIONS = 8192
_FP4_RMS = 2.93

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Step(NamedTuple):
    """A batch: each sequence's new tokens, and its length with them."""

    name: StepName
    queries: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.queries)


def free_memory(device: torch.device) -> int:
    """Return the bytes that the GPU has free, or that the host has in all."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


class Probe:
    """After `run`, `operator` and `kernel` say what ran."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.operator = self.kernel = ""
        self._generator = torch.Generator().manual_seed(0)
        self.fp8 = backend_of(device).fp8

    def run(
        self, operator: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        self.operator = operator.__name__
        self.kernel = tenon.plan(operator, *args, **kwargs).kernel
        return operator(*args, **kwargs)

    def _repeat(self, shape: Sequence[int], convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Return values that `convert` makes of numbers uniform from 0 to 1."""
        count = math.prod(shape)
        pool = convert(torch.rand(min(count, _POOL), generator=self._generator))
        if count <= _POOL:
            return pool.to(self.device).view(*shape)
        if (size := count * pool.itemsize) > 0.8 * free_memory(self.device):
            raise MemoryError(f"a tensor {list(shape)} needs {size / 1e9:.1f} GB; try a larger --tp")
        copies = pool.view(torch.uint8).to(self.device).repeat(-(-count // _POOL))
        return copies.view(pool.dtype)[:count].view(*shape)

    def between(self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._repeat(shape, lambda x: (low + (high - low) * x).to(dtype))

    def values(self, *shape: int, rms: float = 1.0) -> Tensor:
        return self.between(-rms * math.sqrt(3), rms * math.sqrt(3), *shape, dtype=self.dtype)

    def gain(self, width: int) -> Tensor:
        return self.between(0.5, 1.5, width, dtype=self.dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator).to(self.device)

    def permutations(self, rows: int, count: int) -> Tensor:
        return torch.rand(rows, count, generator=self._generator).argsort().to(self.device)

    def scale(self, value: float) -> Tensor:
        return torch.full((1,), value, device=self.device)

    def code_type(self, format: Format) -> torch.dtype:
        return torch.int8 if format.codes == "int8" else self.fp8

    def codes(
        self, dtype: torch.dtype, shape: Sequence[int], scales: Sequence[int], rms: float = 1.0
    ) -> tenon.Quantized:
        """Return codes that span their type, and unequal scales that give them about this RMS."""
        largest = LARGEST_CODE[dtype]
        typical = rms * math.sqrt(3) / largest
        codes = self._repeat(shape, lambda x: encode((2 * x - 1) * largest, dtype))
        return tenon.Quantized(codes, self.between(typical / 2, typical * 3 / 2, *scales))

    def weight(self, format: Format, *shape: int) -> tenon.Quantized:
        """Return quantised matrices [..., N, K] whose products are about as large as their inputs."""
        *batch, n, k = shape
        if format.codes == "mxfp4":
            exponent = 127 + round(math.log2(k**-0.5 / _FP4_RMS))
            return tenon.Quantized(
                self.between(0, 255.99, *batch, n, k // 2, dtype=torch.uint8),
                self.between(exponent - 1, exponent + 1.99, *batch, n, k // MXFP4_GROUP, dtype=torch.uint8),
            )
        scales = {"block": (-(-n // BLOCK), -(-k // BLOCK)), "channel": (n, 1)}.get(
            format.weights or "", (1, 1)
        )
        return self.codes(self.code_type(format), shape, (*batch, *scales), k**-0.5)

    def scheme(self, format: Format, bound: float = 4.0) -> tenon.Scheme:
        """Return how a layer's input is quantised. A static scale saturates at `bound`."""
        dtype = self.code_type(format)
        if format.inputs == "static":
            return tenon.Scheme(dtype, "tensor", static_scale=self.scale(bound / LARGEST_CODE[dtype]))
        return tenon.Scheme(dtype, BLOCK if format.inputs == "block" else format.inputs or "token")

    def rotation(self, tokens: int, rope: Rope) -> tenon.Rotation:
        angles = self.between(0, 2 * math.pi, _POSITIONS, rope.width // 2)
        positions = self.between(0, _POSITIONS - 1, tokens, dtype=torch.int64)
        return tenon.Rotation(positions, angles.cos(), angles.sin(), rope.style, tail=rope.tail)

    def slots(self, tokens: int) -> tuple[int, Tensor]:
        """Return a number of pages, and a slot in them for each token."""
        pages = tokens // PAGE + 2
        return pages, self.permutation(pages * PAGE)[:tokens]

    def block_table(self, lengths: Sequence[int]) -> tuple[int, Tensor]:
        """Return a number of pages, and a table that deals them out to the sequences in a random order."""
        counts = [-(-length // PAGE) for length in lengths]
        rows = self.permutation(sum(counts)).int().split(counts)
        return sum(counts), torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    def cache(self, fp8: bool, *shape: int) -> tuple[Tensor, Tensor | None]:
        """Return a full cache, and its scale if it is fp8."""
        return self.codes(self.fp8, shape, (1,)) if fp8 else (self.values(*shape), None)

    def empty_cache(self, fp8: bool, *shape: int) -> tuple[Tensor, Tensor | None]:
        """Return a cache of zeros, and its scale if it is fp8."""
        zeros = torch.zeros(shape, dtype=self.fp8 if fp8 else self.dtype, device=self.device)
        return zeros, self.scale(1 / 24) if fp8 else None

    def int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def starts(self, counts: Sequence[int]) -> Tensor:
        return self.int32([0, *itertools.accumulate(counts)])
