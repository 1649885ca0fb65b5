"""How a layer may be stored, and which of a model's layers are stored in which way."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from tenon._limits import BLOCK, MXFP4_GROUP, NVFP4_GROUP, WEIGHT_GROUPS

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

    `codes` is "16-bit", "int8", "fp8", "int4", "mxfp4" or "nvfp4", or else the name of a format that Tenon
    lacks. With a `cap`, inputs are clipped to that magnitude before they are quantised. With no `inputs` they
    stay in 16 bits. Then `group` columns share a scale (0 is a whole row), integers may have `zeros`, and
    `packing` names a layout other than compressed-tensors'.
    """

    codes: str
    weights: Literal["tensor", "channel", "block", "group"] | None = None
    inputs: Literal["static", "tensor", "token", "block"] | None = None
    cap: float | None = None
    group: int = 0
    zeros: bool = False
    packing: Literal["gptq", "gptq_v2", "awq"] | None = None

    def __str__(self) -> str:
        if self.weights is None or self in (MXFP4, NVFP4):
            return self.codes
        if self.inputs == "block":
            return f"{self.codes} block"
        weights = self.group if self.weights == "group" else self.weights
        return f"{self.codes} {self.inputs or '16-bit'}/{weights}{' with zero points' * self.zeros}"

    @property
    def is_lacking(self) -> bool:
        return self.weights is None and self != PLAIN

    @property
    def is_weight_only(self) -> bool:
        return self.weights is not None and self.inputs is None

    @property
    def is_integer(self) -> bool:
        return self.codes in ("int4", "int8")

    @property
    def bits(self) -> int:
        return 16 if self == PLAIN else 8 if self.codes in ("int8", "fp8") else 4

    @property
    def granule(self) -> int:
        """The run of a row that shares a scale, which tensor parallelism cannot cut."""
        return self.group or (BLOCK if self.weights == "block" else 1)

    def in_shares_of(self, columns: int) -> "Format":
        """Return the format in groups that divide a rank's columns, if repeating its scales can give such."""
        group = math.gcd(self.group, columns)
        return (
            self._replace(group=group) if self.is_integer and self.group and group in WEIGHT_GROUPS else self
        )


def integers(
    bits: int, group: int | None, zeros: bool, packing: Literal["gptq", "gptq_v2", "awq"] | None = None
) -> Format:
    """Return a format of integer weights and 16-bit inputs. Tools write a whole row's group as -1 or null."""
    if bits not in ((4,) if packing == "awq" else (4, 8)):
        return Format(f"{bits}-bit integer weights{' in AWQ' * (packing == 'awq')}")
    if group in (None, -1):
        return Format(f"int{bits}", "channel", zeros=zeros, packing=packing)
    if group not in WEIGHT_GROUPS:
        return Format(f"int{bits} weights in groups of {group}")
    return Format(f"int{bits}", "group", group=group, zeros=zeros, packing=packing)


def fp8_weights(strategy: str, block: Sequence[int] | None) -> Format:
    """Return a format of fp8 weights and 16-bit inputs, from compressed-tensors' words for it."""
    if strategy == "block" and list(block or ()) == [BLOCK, BLOCK]:
        return Format("fp8", "block", group=BLOCK)
    if strategy in ("tensor", "channel"):
        return Format("fp8", "tensor" if strategy == "tensor" else "channel")
    extent = f" of {list(block)}" if block else ""
    return Format(f"fp8 with 16-bit inputs and a scale for each {strategy}{extent}")


PLAIN = Format("16-bit")
MXFP4 = Format("mxfp4", "group", group=MXFP4_GROUP)
NVFP4 = Format("nvfp4", "group", group=NVFP4_GROUP)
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
        return next(named, {"linear": self.linear, "experts": self.experts, "spared": PLAIN}[kind])

    def formats(self) -> list[Format]:
        """Return each format that a weight may have, other than 16-bit."""
        formats = self.linear, self.experts, *(format for _, format in self.targets)
        return [format for format in dict.fromkeys(formats) if format != PLAIN]
