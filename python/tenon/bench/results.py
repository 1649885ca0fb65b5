"""What a run finds. The JSON file is these records, field for field."""

import dataclasses
import json

from tenon.bench.ceilings import Ceilings

MISSING = " is missing: "
"""Stands between a peer's name and the reason, in a note of `unavailable`."""


@dataclasses.dataclass
class Comparison:
    """A peer's time on one shape, and its ratio to ours."""

    name: str
    us: float
    ratio: float


@dataclasses.dataclass
class ShapeResult:
    """One shape of a target. What could not be measured is None, and `errors` says why.

    `rate` is in the `unit` of the ceiling that binds the shape, and `share` is its fraction of that ceiling.
    `unavailable` says why an optional peer gave no figure, which is no failure. In a grid, `peer` is the
    fastest of `peers`, and a `drawn` shape comes from the seed.
    """

    shape: str
    kernel: str | None = None
    us: float | None = None
    rate: float | None = None
    unit: str | None = None
    share: float | None = None
    peer: Comparison | None = None
    extra: Comparison | None = None
    errors: list[str] = dataclasses.field(default_factory=list)
    aiter: Comparison | None = None
    unavailable: list[str] = dataclasses.field(default_factory=list)
    peers: list[Comparison] = dataclasses.field(default_factory=list)
    drawn: bool = False


@dataclasses.dataclass
class WorstCase:
    """The lowest ratio of a grid. `shape` and `ratio` are None if no case has one."""

    shape: str | None
    ratio: float | None
    floor: float | None
    goal: float | None


@dataclasses.dataclass
class TargetResult:
    """A named target, or a grid if it has a `worst`. `floor` and `goal` are None on a device that has none.

    A named target's `ratio` needs every shape. A grid's is over the cases that have one, as `summary` says;
    its `floor_met` needs them all, and covers both floors.
    """

    description: str
    peer: str
    ratio: float | None
    summary: str
    floor: float | None
    goal: float | None
    floor_met: bool | None
    shapes: list[ShapeResult]
    worst: WorstCase | None = None
    seconds: float = 0.0

    def failed(self) -> bool:
        """Say whether a result was wrong or a call did not run. Missing the floor is no failure."""
        return any(shape.errors for shape in self.shapes)


@dataclasses.dataclass
class Trial:
    """A configuration and its time, which is None if it failed. A `rough` time is that of one eager call."""

    kernel: str
    tile: tuple[int, int]
    cluster: int
    stages: int
    splits: int
    us: float | None = None
    rough: bool = False

    def __str__(self) -> str:
        counts = {"c": self.cluster, "s": self.stages, "/": self.splits}
        tile = ["{}x{}".format(*self.tile)] * (self.tile != (1, 1))
        return " ".join(
            [self.kernel, *tile, *(f"{mark}{count}" for mark, count in counts.items() if count > 1)]
        )


@dataclasses.dataclass
class SweptCase:
    """The chosen configuration is the first of `trials`. `ratio` is its time over that of `trials[best]`."""

    shape: str
    trials: list[Trial] = dataclasses.field(default_factory=list)
    best: int | None = None
    ratio: float | None = None
    errors: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SweepResult:
    """The geometric mean and the highest of the ratios of a target's cases."""

    description: str
    mean: float | None
    worst: float | None
    worst_shape: str | None
    cases: list[SweptCase]
    seconds: float = 0.0

    def failed(self) -> bool:
        return any(case.errors for case in self.cases)


@dataclasses.dataclass
class Timing:
    """A layer or a part. `bytes` is the least that it moves; `share` is that rate over the memory ceiling."""

    name: str
    kernel: str | None
    us: float
    bytes: int
    share: float


@dataclasses.dataclass
class LayerResult:
    """A decoder layer: each operator timed alone, and all of them in sequence. With `errors`, none is."""

    description: str
    shape: str
    operators: list[Timing] = dataclasses.field(default_factory=list)
    total: Timing | None = None
    errors: list[str] = dataclasses.field(default_factory=list)

    def failed(self) -> bool:
        return bool(self.errors)


@dataclasses.dataclass
class Report:
    """A whole run. `vllm` is the release that peers came from."""

    commit: str
    card: str
    backend: str
    torch: str
    forced_kernel: str | None
    ceilings: Ceilings
    seed: int = 0
    vllm: str | None = None
    targets: dict[str, TargetResult] = dataclasses.field(default_factory=dict)
    layers: dict[str, LayerResult] = dataclasses.field(default_factory=dict)
    sweeps: dict[str, SweepResult] = dataclasses.field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False) + "\n"
