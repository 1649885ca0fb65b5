"""How a layer may be stored, and which of a model's layers are stored in which way."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from tenon._limits import BLOCK, MXFP4_GROUP

# A "spared" matrix, such as a router or `lm_head`, is quantised only where the settings name it.
Kind = Literal["linear", "experts", "spared"]

# Each of an expert's matrices, in the spellings of checkpoints. Gate and up may be stored as one.
EXPERT_MATRICES = {
    "gate_proj": ("gate_proj", "w1", "gate_up_proj", "w13"),
    "up_proj": ("up_proj", "w3", "gate_up_proj", "w13"),
    "down_proj": ("down_proj", "w2"),
}


def expert_names(layer: str, expert: int, matrix: str) -> list[str]:
    """Return what settings may call an expert's matrix: by itself, in the stack of all, or by its layer."""
    owners = f"{layer}.{expert}", layer
    return [*(f"{owner}.{name}" for owner in owners for name in EXPERT_MATRICES[matrix]), layer]


class Format(NamedTuple):
    """A weight's codes, and what shares a scale in the weight and in its input.

    `codes` is "16-bit", "int8", "fp8" or "mxfp4", or else the name of a format that Tenon lacks. With a
    `cap`, inputs are clipped to that magnitude before they are quantised.
    """

    codes: str
    weights: Literal["tensor", "channel", "block"] | None = None
    inputs: Literal["static", "tensor", "token", "block"] | None = None
    cap: float | None = None

    def __str__(self) -> str:
        if self.inputs is None:
            return self.codes
        return (
            f"{self.codes} block" if self.inputs == "block" else f"{self.codes} {self.inputs}/{self.weights}"
        )

    @property
    def is_lacking(self) -> bool:
        return self.inputs is None and self not in (PLAIN, MXFP4)

    @property
    def granule(self) -> int:
        """The run of a row that shares a scale, which tensor parallelism cannot cut."""
        return MXFP4_GROUP if self == MXFP4 else BLOCK if self.weights == "block" else 1


PLAIN = Format("16-bit")
MXFP4 = Format("mxfp4")
BLOCK_FP8 = Format("fp8", "block", "block")
FP8_CACHE = Format("fp8", "tensor", "static")


class Quantization(NamedTuple):
    """A checkpoint's settings. `targets` has patterns of modules, the first of which to match one wins.

    A layer that none matches has the format `linear` or `experts`. `matches(name, pattern)` is the rule of
    the tool that wrote the patterns.
    """

    linear: Format = PLAIN
    experts: Format = PLAIN
    targets: Sequence[tuple[str, Format]] = ()
    ignored: Sequence[str] = ()
    matches: Callable[[str, str], bool] = str.__eq__
    cache: Format = PLAIN

    def format_of(self, names: Sequence[str], kind: Kind) -> Format:
        """Return the format of a layer that the checkpoint has under one of these names."""
        if any(self.matches(name, pattern) for pattern in self.ignored for name in names):
            return PLAIN
        return self.format_of_codes(names, kind)

    def format_of_codes(self, names: Sequence[str], kind: Kind) -> Format:
        """The same, for a layer that is known to be quantised."""
        named = (each for pattern, each in self.targets if any(self.matches(x, pattern) for x in names))
        format = next(named, {"linear": self.linear, "experts": self.experts, "spared": PLAIN}[kind])
        return Format("MXFP4 outside routed experts") if format == MXFP4 and kind != "experts" else format

    def formats(self) -> list[Format]:
        """Return each format that a weight may have, other than 16-bit."""
        formats = self.linear, self.experts, *(format for _, format in self.targets)
        return [format for format in dict.fromkeys(formats) if format != PLAIN]
