"""Fills the caches of the peers that compile, from many processes at once. Nothing is timed.

DeepGEMM and Triton compile for seconds at each new configuration, and the driver compiles Marlin's PTX. All
three keep the result on disk, where the timed run finds it.
"""

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

import torch

from tenon.bench.peers import why_missing
from tenon.bench.runner import Machine
from tenon.bench.suite import find, workers
from tenon.bench.target import Peer, Shape, draw
from tenon.bench.targets.moe_inputs import shared_layer

_SHARD = 3  # Neighbouring shapes often share a kernel, so they go to one process.


def precompile(names: Sequence[str], machine: Machine, seed: int, jobs: int) -> list[str]:
    """Call each compiling peer of these targets once at each shape, and return the problems that it met."""
    names = [name for name in names if _compiling(name, machine)]
    shards = []
    for name in reversed(names):  # The experts come last in a run, and their shards are the slowest.
        shapes = find(name).on(machine.device).shapes(seed)
        shards += [(name, shapes[first : first + _SHARD]) for first in range(0, len(shapes), _SHARD)]
    with workers(jobs) as pool:
        futures = [pool.submit(_compile, name, shapes, machine) for name, shapes in shards]
        for peer in (peer for name in names for peer in _compiling(name, machine)):
            why_missing(peer.library)  # Importing vLLM takes seconds, and this process has them to spare.
        try:
            return list(dict.fromkeys(problem for future in futures for problem in future.result()))
        except BrokenExecutor as error:
            return [str(error)]


def _compiling(name: str, machine: Machine) -> list[Peer]:
    return [peer for peer in find(name).on(machine.device).peers if peer.compiles]


def _compile(name: str, shapes: Sequence[Shape], machine: Machine) -> list[str]:
    torch.set_num_threads(1)
    problems = []
    for peer in (peer for peer in _compiling(name, machine) if not why_missing(peer.library)):
        try:
            for shape in filter(peer.takes, shapes):
                _call_once(peer, shape, machine.device)
        except Exception as error:
            problems.append(f"{name}, {peer.name}: {(str(error).strip() or repr(error)).splitlines()[0]}")
    return problems


def _call_once(peer: Peer, shape: Shape, device: torch.device) -> None:
    """Hold one set of inputs at a time, since all processes share the GPU's memory."""
    peer.bind(draw(peer.shape(shape), device))()
    shared_layer.cache_clear()
    torch.cuda.empty_cache()
