"""Runs a target or a grid: draws inputs, checks every contender, times them together and gives the ratios."""

import contextlib
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

import tenon
from tenon.bench.ceilings import Ceilings
from tenon.bench.peers import why_missing
from tenon.bench.results import MISSING, Comparison, ShapeResult, TargetResult, WorstCase
from tenon.bench.target import TENON, Grid, Peer, Reading, Shape, Target, Work
from tenon.bench.timing import Calls, measure, release_memory

_LAUNCH_SECONDS = 2e-6  # About the least that a kernel takes in a graph on an H100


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


class Case:
    """The rotating sets of inputs of one shape."""

    def __init__(self, target: Target | Grid, shape: Shape, device: torch.device) -> None:
        self._sets = target.draw(shape, device)
        judge = functools.partial(shape.judge, self._sets[0], target.thorough)
        self._judge = judge if target.in_place else functools.cache(judge)
        # Were one freed, the next contender would find the right answer in its empty output.
        self._outputs: list[object] = []

    def plan(self) -> tenon.Plan:
        return tenon.plan(TENON.bind(self._sets[0]))

    def checked(self, peer: Peer) -> Calls:
        """Return the peer's call on each set, once the first has given the right result."""
        check, calls = self._judge(), [peer.bind(call) for call in self._sets]
        self._outputs.append(calls[0]())
        check(self._outputs[-1], peer.slack)
        return calls


def run_target(
    target: Target | Grid,
    machine: Machine,
    ceilings: Ceilings,
    seed: int = 0,
    on_shape: Callable[[], None] = lambda: None,
) -> TargetResult:
    """Run each shape of a target or grid, and call `on_shape` after it. Failures are recorded, not raised."""
    setup = target.on(machine.device)
    missing = {peer.name: reason for peer in setup.peers if (reason := why_missing(peer.library))}
    peers, results = [peer for peer in setup.peers if peer.name not in missing], []
    for index, shape in enumerate(setup.shapes(seed)):
        results.append(result := ShapeResult(target.label(shape), drawn=index >= len(setup.fixed)))
        result.unavailable += [f"{name}{MISSING}{reason}" for name, reason in missing.items()]
        with recording(result.errors, "timing"):
            if contenders := _contenders(target, shape, peers, machine, result):
                if isinstance(target, Grid):
                    _time_case(contenders, shape, machine.device, ceilings, result)
                else:
                    _time_shape(contenders, target, shape, machine, ceilings, result)
            del contenders  # The next shape's inputs take the place of these.
        if isinstance(target, Target):
            release_memory()
        on_shape()
    release_memory()
    if isinstance(target, Grid):
        return _summarize_grid(target, machine, results)
    return _summarize(target, machine, results)


def _time_shape(
    contenders: dict[str, Calls],
    target: Target,
    shape: Shape,
    machine: Machine,
    ceilings: Ceilings,
    result: ShapeResult,
) -> None:
    setup, device = target.on(machine.device), machine.device
    seconds = measure(contenders, device, on_host=target.on_host)
    _record_time(result, seconds["Tenon"], shape.work(), ceilings)

    def compare(peer: Peer | Reading | None) -> Comparison | None:
        if isinstance(peer, Reading):
            seconds[peer.name] = peer.size(shape) / ceilings.bytes_per_second
        if peer is None or peer.name not in seconds:
            return None
        comparison = _comparison(peer.name, seconds)
        if target.cliff and isinstance(peer, Peer):
            ours, theirs = (_least_seconds(each.work(), ceilings) for each in (shape, peer.shape(shape)))
            comparison.ratio *= ours / theirs
        return comparison

    result.peer, result.extra = compare(setup.peer), compare(setup.extra)
    if machine.with_aiter and target.aiter:
        # The two are timed apart from the other peers, so that a failure of AITER's costs no other figure.
        with recording(result.unavailable, "AITER"):
            calls = Case(target, target.aiter.shape(shape), device).checked(target.aiter)
            pair = {"Tenon": contenders["Tenon"], "AITER": _capturable(calls, device)}
            result.aiter = _comparison("AITER", measure(pair, device))


def _time_case(
    contenders: dict[str, Calls], shape: Shape, device: torch.device, ceilings: Ceilings, result: ShapeResult
) -> None:
    seconds = measure(contenders, device, low_estimate(shape, device, ceilings))
    _record_time(result, seconds["Tenon"], shape.work(), ceilings)
    result.peers = [_comparison(name, seconds) for name in seconds if name != "Tenon"]
    result.peer = min(result.peers, key=lambda peer: peer.us, default=None)


def _comparison(name: str, seconds: dict[str, float]) -> Comparison:
    return Comparison(name, seconds[name] * 1e6, seconds[name] / seconds["Tenon"])


def _summarize(target: Target, machine: Machine, results: list[ShapeResult]) -> TargetResult:
    ratios = [shape.peer.ratio for shape in results if shape.peer]
    ratio = None
    if len(ratios) == len(results):
        ratio = min(ratios) if target.cliff else statistics.geometric_mean(ratios)
    floor = target.floor if machine.has_floors else None
    return TargetResult(
        description=target.description,
        peer=target.on(machine.device).peer.name,
        ratio=ratio,
        summary="worst shape" if target.cliff else "geometric mean",
        floor=floor,
        goal=target.goal if machine.has_floors else None,
        floor_met=None if floor is None or ratio is None else ratio >= floor,
        shapes=results,
    )


def _summarize_grid(grid: Grid, machine: Machine, results: list[ShapeResult]) -> TargetResult:
    ratios = [(case.peer.ratio, case.shape) for case in results if case.peer]
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios) if ratios else None
    worst, worst_shape = min(ratios) if ratios else (None, None)
    floor, worst_floor = grid.floor if machine.has_floors else (None, None)
    goal, worst_goal = grid.goal if machine.has_floors else (None, None)
    complete, met = len(ratios) == len(results), None
    if machine.has_floors and complete and mean is not None and worst is not None:
        met = mean >= grid.floor.mean and worst >= grid.floor.worst
    return TargetResult(
        description=grid.description,
        peer=" or ".join(peer.name for peer in grid.on(machine.device).peers),
        ratio=mean,
        summary="geometric mean" + ("" if complete else f" of {len(ratios)} of {len(results)} cases"),
        floor=floor,
        goal=goal,
        floor_met=met,
        shapes=results,
        worst=WorstCase(worst_shape, worst, worst_floor, worst_goal),
    )


def _contenders(
    target: Target | Grid, shape: Shape, peers: Sequence[Peer], machine: Machine, result: ShapeResult
) -> dict[str, Calls]:
    """Return the calls of those whose result is right, or nothing if Tenon's is not."""
    torch.manual_seed(0)
    contenders: dict[str, Calls] = {}
    with recording(result.errors, "Tenon"):
        case = Case(target, shape, machine.device)
        result.kernel = case.plan().kernel
        contenders["Tenon"] = case.checked(TENON)
    optional = machine.peers_are_optional
    for peer in (peer for peer in peers if contenders and peer.takes(shape)):
        with recording(result.unavailable if optional else result.errors, peer.name):
            if isinstance(target, Target):
                case = Case(target, peer.shape(shape), machine.device)
            calls = case.checked(peer)
            contenders[peer.name] = _capturable(calls, machine.device) if optional else calls
    return contenders


def _capturable(calls: Calls, device: torch.device) -> Calls:
    """Raise if the calls wait for the GPU, which would spoil the capture of a graph."""
    if device.type == "cuda":
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it does not see every wait.
            torch.cuda.set_sync_debug_mode("error")
        try:
            calls[0]()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return calls


def _binding_limit(work: Work, ceilings: Ceilings) -> tuple[int, float, str]:
    """Return the amount, ceiling and unit of whichever takes longer at its ceiling: bytes or FLOPs."""
    limits = (
        (work.read_bytes + work.written_bytes, ceilings.bytes_per_second, "TB/s"),
        (work.flops, ceilings.flops_per_second, "TFLOP/s"),
    )
    return max(limits, key=lambda limit: limit[0] / limit[1])


def _least_seconds(work: Work, ceilings: Ceilings) -> float:
    """Return the time of the work at the ceiling that binds it."""
    amount, ceiling, _ = _binding_limit(work, ceilings)
    return amount / ceiling


def low_estimate(shape: Shape, device: torch.device, ceilings: Ceilings) -> float | None:
    """Return a time that a call on a GPU will hardly beat, to spare `measure` its trial."""
    return _least_seconds(shape.work(), ceilings) + _LAUNCH_SECONDS if device.type == "cuda" else None


def _record_time(result: ShapeResult, seconds: float, work: Work, ceilings: Ceilings) -> None:
    """Note Tenon's time, and its rate against the ceiling that binds the work."""
    amount, ceiling, result.unit = _binding_limit(work, ceilings)
    result.us, result.rate = seconds * 1e6, amount / seconds / 1e12
    result.share = result.rate * 1e12 / ceiling


@contextlib.contextmanager
def recording(notes: list[str], who: str) -> Iterator[None]:
    """Note any failure of the block, so that the rest of the run goes on."""
    try:
        yield
    except Exception as error:
        notes.append(f"{who}: {str(error).strip() or type(error).__name__}")
