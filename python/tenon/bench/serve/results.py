"""What a run finds. The JSON file is these records, field for field."""

import dataclasses
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any, Literal

from tenon.bench.serve.workloads import Workload

Side = Literal["stock", "tenon"]
SIDES: tuple[Side, ...] = typing.get_args(Side)


@dataclasses.dataclass
class Kernel:
    """A kernel's part in one step."""

    name: str
    calls: float
    us: float


@dataclasses.dataclass
class Cell:
    """One figure of each side. `ratio` is above 1 where Tenon is faster, whatever the unit.

    `seconds` has, for each side and round, the time of each batch. `census` has each side's kernels.
    """

    name: str
    unit: str
    stock: float | None = None
    tenon: float | None = None
    ratio: float | None = None
    floor: float | None = None
    goal: float | None = None
    seconds: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    census: dict[str, list[Kernel]] = dataclasses.field(default_factory=dict)

    def set_figure(self, side: Side, figure: float) -> None:
        """Noise can make a difference of two times negative, which is no figure."""
        setattr(self, side, figure if figure > 0 else None)
        self.ratio = None
        if self.stock and self.tenon:
            self.ratio = self.stock / self.tenon if self.unit == "ms" else self.tenon / self.stock


@dataclasses.dataclass
class EngineResult:
    """One side's engine. `started_among` counts the engines that started at once. Memory is per rank."""

    start_seconds: float
    started_among: int
    cache_tokens: int | None
    weight_bytes: int | None
    peak_bytes: int | None = None


@dataclasses.dataclass
class Difference:
    """How far the two sides' log-probabilities of the same tokens are apart."""

    tokens: int
    mean: float
    largest: float
    same_top_token: float


@dataclasses.dataclass
class ModelResult:
    """One model. It holds all that is known of its run, so that results from several files can be joined."""

    name: str
    description: str
    seeded: bool
    card: str
    versions: dict[str, str]
    workload: Workload
    options: dict[str, Any]
    disabled: list[str]
    enabled: list[str]
    cells: list[Cell]
    engines: dict[str, EngineResult] = dataclasses.field(default_factory=dict)
    plugin_table: str = ""
    logprobs: dict[str, Difference] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None
    complete: bool = False

    def variant(self) -> list[str]:
        """Say how the run differs from a plain one."""
        cache = self.options.get("kv_cache_dtype", "auto")
        ranks = self.options.get("tensor_parallel_size", 1)
        facts = {
            f"{cache} cache": cache != "auto",
            f"TP {ranks}": ranks != 1,
            f"without {', '.join(self.disabled)}": self.disabled,
            f"with {', '.join(self.enabled)}": self.enabled,
        }
        return [text for text, holds in facts.items() if holds]


@dataclasses.dataclass
class Report:
    models: list[ModelResult]

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a run that is killed leaves a whole one."""
        text = json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False) + "\n"
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
            path.write_text(text)
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(text)
        draft.replace(path)


def load(path: Path) -> Report:
    try:
        report: Report = _build(Report, json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a result of `tenon bench serve`: {error}") from error
    return report


def _build(kind: Any, value: Any) -> Any:
    """Turn JSON's `value` into the annotated type `kind`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(inner[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _build(hints[key], each) for key, each in value.items() if key in hints})
    if origin is dict and isinstance(value, dict):
        return {key: _build(inner[1], each) for key, each in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_build(inner[0], each) for each in value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind is Any or (kind is not float and type(value) is kind):
        return value
    raise ValueError(f"it has {json.dumps(value)[:40]} where {kind.__name__} was expected")
