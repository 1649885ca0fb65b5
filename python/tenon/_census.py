"""Counts the kernels that run in a block of code, and their time."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tenon._control import count_calls

Census = dict[str, tuple[int, float]]  # Kernel name: (launches, seconds)

_TENON_KERNEL = re.compile(r"(?:void )?tenon::(gpu|hopper)::(?:\w+::)*(\w+)_kernel\b")


def kernel_name(function: str) -> str:
    """Return the name of a device function as `tenon.plan` gives it, or mark it as PyTorch's."""
    function = function.replace("(anonymous namespace)::", "")
    if match := _TENON_KERNEL.match(function):
        return f"{match[1]}.{match[2]}"
    qualified = re.split(r"[<(]", function.removeprefix("void "), maxsplit=1)[0].strip()
    return qualified if qualified.startswith("tenon::") else f"PyTorch: {qualified.rpartition('::')[2]}"


@contextmanager
def take_census(device: torch.device, name_of: Callable[[str], str] = kernel_name) -> Iterator[Census]:
    """Yield a dict that is filled when the block ends. On a GPU it has PyTorch's kernels too."""
    if device.type == "cpu":
        with count_calls() as counts:
            yield counts
        return
    census: Census = {}
    torch.cuda.synchronize(device)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        yield census
        torch.cuda.synchronize(device)
    events = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    if not events:
        raise RuntimeError("the profiler saw no GPU activity, so there is no census; is CUPTI available?")
    launches = ((event.name, event.time_range.start, event.time_range.end) for event in events)
    census.update(tally(launches, name_of))


def tally(
    launches: Iterable[tuple[str, float, float]], name_of: Callable[[str], str] = kernel_name
) -> Census:
    """Sum launches given as (device function, start, end), in microseconds.

    A kernel may start early and wait for the one before it. That time is counted once, for the earlier.
    """
    census: Census = {}
    busy_until = float("-inf")
    for function, start, end in sorted(launches, key=lambda launch: launch[1]):
        name = name_of(function)
        count, seconds = census.get(name, (0, 0.0))
        census[name] = (count + 1, seconds + max(0.0, end - max(start, busy_until)) / 1e6)
        busy_until = max(busy_until, end)
    return census
