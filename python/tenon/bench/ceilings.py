"""Measures the most that the device can do, to judge the operators by."""

import dataclasses
from functools import partial

import torch

from tenon.bench.timing import Calls, measure

_BUFFER_BYTES = {"cuda": 2**30, "cpu": 2**28}
_MATRIX_SIZE = {"cuda": 8192, "cpu": 1024}
# A CPU without bf16 instructions multiplies fastest in fp32.
_MATRIX_TYPES = {"cuda": [torch.bfloat16], "cpu": [torch.bfloat16, torch.float32]}


@dataclasses.dataclass(frozen=True)
class Ceilings:
    """The measured rates of memory and of dense matrix products."""

    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(device: torch.device) -> Ceilings:
    """Take the best of several ways to stream memory, and a large matrix product."""
    return Ceilings(_memory_rate(device), _matrix_rate(device))


def _memory_rate(device: torch.device) -> float:
    data = torch.rand(_BUFFER_BYTES[device.type] // 4, device=device)
    first, second = data.chunk(2)
    ways: dict[str, Calls] = {  # Each moves the buffer's bytes once.
        "sum": [data.sum],
        "row sums": [partial(data.view(-1, 8192).sum, -1)],
        "dot": [partial(torch.dot, first, second)],
        "copy": [partial(second.copy_, first)],
    }
    return data.nbytes / min(measure(ways, device).values())


def _matrix_rate(device: torch.device) -> float:
    size = _MATRIX_SIZE[device.type]
    ways: dict[torch.dtype, Calls] = {
        dtype: [partial(torch.nn.functional.linear, *torch.randn(2, size, size, dtype=dtype, device=device))]
        for dtype in _MATRIX_TYPES[device.type]
    }
    return 2 * size**3 / min(measure(ways, device).values())
