"""Runs a named target: draws inputs, checks every contender, times them together and works out the ratios."""

import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tenon
from tenon.bench.ceilings import Ceilings
from tenon.bench.peers import why_missing
from tenon.bench.results import MISSING, Comparison, ShapeResult, TargetResult
from tenon.bench.target import Draw, Peer, Reading, Setup, Shape, Target, Work
from tenon.bench.timing import Calls, measure, release_memory, set_count


@dataclasses.dataclass(frozen=True)
class Machine:
    """Where the benchmark runs. The floors are those of Hopper, and apply nowhere else."""

    device: torch.device
    backend: str
    card: str
    has_floors: bool
    with_aiter: bool = False

    @property
    def peers_are_optional(self) -> bool:
        """The peers were chosen for Hopper, and other GPUs lack some of them."""
        return self.backend in ("cuda", "hip") and not self.has_floors

    def setup(self, target: Target[Any]) -> Setup[Any]:
        return target.cpu if self.device.type == "cpu" else target.gpu


def find_machine(device_type: str | None = None) -> Machine:
    """Choose the default back end of a type of device: by default the GPU, or without one the CPU."""
    device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
    backend = next((b for b in tenon.backends() if b.device_type == device_type and b.devices), None)
    if backend is None:
        raise RuntimeError(f"no back end can run on a {device_type} device here; `tenon info` says why")
    if device_type == "cpu":
        card = f"{backend.devices[0]} (threads: {torch.get_num_threads()})"
        return Machine(torch.device("cpu"), backend.name, card, has_floors=False)
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} cannot use the GPU")
    hopper = backend.name == "cuda" and torch.cuda.get_device_capability()[0] == 9
    return Machine(torch.device("cuda"), backend.name, torch.cuda.get_device_name(), hopper)


def run_target(
    target: Target[Any], machine: Machine, ceilings: Ceilings, on_shape: Callable[[], None] = lambda: None
) -> TargetResult:
    """Run each shape of a target, and call `on_shape` after it. Failures are recorded, not raised."""
    setup = machine.setup(target)
    shapes = []
    for shape in setup.shapes:
        result = ShapeResult(str(shape))
        with recording(result, "timing"):
            _run_shape(target, shape, machine, ceilings, result)
            release_memory()
        shapes.append(result)
        on_shape()

    ratios = [shape.peer.ratio for shape in shapes if shape.peer]
    ratio = None
    if len(ratios) == len(shapes):
        ratio = min(ratios) if target.cliff else statistics.geometric_mean(ratios)
    floor = target.floor if machine.has_floors else None
    return TargetResult(
        description=target.description,
        peer=setup.peer.name,
        ratio=ratio,
        summary="worst shape" if target.cliff else "geometric mean",
        floor=floor,
        goal=target.goal if machine.has_floors else None,
        floor_met=None if floor is None or ratio is None else ratio >= floor,
        shapes=shapes,
    )


def _run_shape(
    target: Target[Any], shape: Shape, machine: Machine, ceilings: Ceilings, result: ShapeResult
) -> None:
    setup, device = machine.setup(target), machine.device
    torch.manual_seed(0)
    contenders: dict[str, Calls] = {}
    with recording(result, "Tenon"):
        result.kernel = tenon.plan(target.draw(shape, device).run).kernel
        contenders["Tenon"] = _checked_calls(target.draw, shape, device)
    if not contenders:
        return

    for peer in (peer for peer in (setup.peer, setup.extra) if isinstance(peer, Peer)):
        if reason := why_missing(peer.library):
            result.unavailable.append(missing_note(peer.name, reason))
            continue
        optional = machine.peers_are_optional
        with recording(result, peer.name, optional):
            calls = _checked_calls(peer.draw, peer.shape(shape), device)
            contenders[peer.name] = capturable(calls, device) if optional else calls

    us = {name: seconds * 1e6 for name, seconds in measure(contenders, device).items()}
    record_time(result, us["Tenon"], shape.work(), ceilings)

    def compare(peer: Peer[Any] | Reading[Any]) -> Comparison | None:
        if isinstance(peer, Reading):
            reading_us = peer.size(shape) / ceilings.bytes_per_second * 1e6
            return Comparison(peer.name, reading_us, reading_us / us["Tenon"])
        peer_us = us.get(peer.name)
        if peer_us is None:
            return None
        ratio = peer_us / us["Tenon"]
        if target.cliff:
            ratio *= least_seconds(shape.work(), ceilings) / least_seconds(peer.shape(shape).work(), ceilings)
        return Comparison(peer.name, peer_us, ratio)

    result.peer = compare(setup.peer)
    result.extra = compare(setup.extra) if setup.extra else None
    if machine.with_aiter and target.aiter:
        # The two are timed apart from the other peers, so that a failure of AITER's costs no other figure.
        with recording(result, "AITER", optional=True):
            theirs = capturable(_checked_calls(target.aiter, shape, device), device)
            seconds = measure({"Tenon": contenders["Tenon"], "AITER": theirs}, device)
            ratio = seconds["AITER"] / seconds["Tenon"]
            result.aiter = Comparison("AITER", seconds["AITER"] * 1e6, ratio)


def capturable(calls: Calls, device: torch.device) -> Calls:
    """Raise if the calls wait for the GPU, which would spoil the capture of a graph."""
    if device.type == "cuda":
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it does not see every wait.
            torch.cuda.set_sync_debug_mode("error")
        try:
            calls[0]()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return calls


def _checked_calls(draw: Draw[Any], shape: Shape, device: torch.device) -> Calls:
    """Return a call for each rotating set of inputs, once the first has given the right result."""
    first = draw(shape, device)
    first.check(first.run())
    others = [draw(shape, device) for _ in range(set_count(shape.work().read_bytes, device) - 1)]
    return [call.run for call in (first, *others)]


def _binding_limit(work: Work, ceilings: Ceilings) -> tuple[int, float, str]:
    """Return the amount, ceiling and unit of whichever takes longer at its ceiling: bytes or FLOPs."""
    limits = (
        (work.read_bytes + work.written_bytes, ceilings.bytes_per_second, "TB/s"),
        (work.flops, ceilings.flops_per_second, "TFLOP/s"),
    )
    return max(limits, key=lambda limit: limit[0] / limit[1])


def least_seconds(work: Work, ceilings: Ceilings) -> float:
    """Return the time of the work at the ceiling that binds it."""
    amount, ceiling, _ = _binding_limit(work, ceilings)
    return amount / ceiling


def record_time(result: ShapeResult, us: float, work: Work, ceilings: Ceilings) -> None:
    """Note Tenon's time, and its rate against the ceiling that binds the work."""
    amount, ceiling, result.unit = _binding_limit(work, ceilings)
    result.us, result.rate = us, amount / us / 1e6
    result.share = result.rate * 1e12 / ceiling


def missing_note(peer: str, reason: str) -> str:
    return f"{peer}{MISSING}{reason}"


@contextlib.contextmanager
def recording(result: ShapeResult, who: str, optional: bool = False) -> Iterator[None]:
    """Note any failure of the block in the result, so that the rest of the run goes on."""
    try:
        yield
    except Exception as error:
        notes = result.unavailable if optional else result.errors
        notes.append(f"{who}: {str(error).strip() or type(error).__name__}")
