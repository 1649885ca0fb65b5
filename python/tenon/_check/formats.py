"""Reads from a `quantization_config` how each linear layer and the KV cache are stored."""

import fnmatch
import re
from typing import Literal, NamedTuple

from tenon._check.config import Fields
from tenon._limits import BLOCK, MXFP4_GROUP


class Format(NamedTuple):
    """A weight's codes, and what shares a scale in the weight and in its input."""

    codes: Literal["16-bit", "int8", "fp8", "mxfp4"]
    weights: Literal["tensor", "channel", "block"] | None = None
    inputs: Literal["static", "tensor", "token", "block"] | None = None

    def __str__(self) -> str:
        if self.inputs is None:
            return self.codes
        return (
            f"{self.codes} block" if self.inputs == "block" else f"{self.codes} {self.inputs}/{self.weights}"
        )

    @property
    def granule(self) -> int:
        """The run of a row that shares a scale, which tensor parallelism cannot cut."""
        return MXFP4_GROUP if self.codes == "mxfp4" else BLOCK if self.weights == "block" else 1


PLAIN = Format("16-bit")
_MXFP4 = Format("mxfp4")
_BLOCK_FP8 = Format("fp8", "block", "block")


class Quantization(NamedTuple):
    """Formats, each with the patterns of the modules that it is for, and the patterns of those left alone."""

    groups: tuple[tuple[list[str], Format], ...] = ()
    ignored: tuple[str, ...] = ()
    fp8_cache: bool = False

    def format_of(self, module: str) -> Format:
        if any(_matches(pattern, module) for pattern in self.ignored):
            return PLAIN
        named = (each for targets, each in self.groups if any(_matches(t, module) for t in targets))
        by_class = (each for targets, each in self.groups if "Linear" in targets)
        return next(named, next(by_class, PLAIN))


def _matches(pattern: str, module: str) -> bool:
    """A pattern is a regular expression after "re:", or else a run of the name's parts, with wildcards."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], module) is not None
    if "*" in pattern:
        return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
    return f".{pattern}." in f".{module}."


def read_quantization(*configs: Fields) -> Quantization:
    """Read the first `quantization_config` in these. Raise ValueError if Tenon has no kernel for it."""
    owner = next((config for config in configs if "quantization_config" in config), None)
    if owner is None:
        return Quantization()
    settings = owner.section("quantization_config")
    method = settings.choice("quant_method", ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4"))
    if method == "compressed-tensors":
        sections = settings.section("config_groups").sections() if "config_groups" in settings else []
        groups = tuple((_patterns(each, "targets") or ["Linear"], _group_format(each)) for each in sections)
    elif method == "mxfp4":
        groups = ((["experts"], _MXFP4),)
    else:
        groups = (
            (["Linear"], _fp8_format(settings) if method == "fp8" else Format("fp8", "channel", "token")),
        )
    lists = "ignore", "ignored_layers", "modules_to_not_convert"
    ignored = tuple(pattern for key in lists for pattern in _patterns(settings, key))
    return Quantization(groups, ignored, _has_fp8_cache(settings))


def _patterns(settings: Fields, key: str) -> list[str]:
    patterns = settings.list_of(key, str)
    for pattern in patterns:
        try:
            _matches(pattern, "")
        except re.error as error:
            settings.refuse(key, f"regular expressions, but in {pattern!r}: {error}")
    return patterns


def _has_fp8_cache(settings: Fields) -> bool:
    if "kv_cache_scheme" not in settings:
        return False
    cache = settings.section("kv_cache_scheme")
    cache.choice("type", ["float"])
    cache.choice("num_bits", [8])
    cache.choice("strategy", ["tensor"], "tensor")
    return True


def _fp8_format(settings: Fields) -> Format:
    if "weight_block_size" in settings:
        settings.choice("weight_block_size", [[BLOCK, BLOCK]])
        settings.choice("activation_scheme", ["dynamic"], "dynamic")
        return _BLOCK_FP8
    static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    return Format("fp8", "tensor", "static" if static else "tensor")


def _group_format(group: Fields) -> Format:
    """Read one of compressed-tensors' `config_groups`."""
    weights = group.section("weights")
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    weights.choice("symmetric", [True], True)
    if weights.choice("num_bits", (8, 4) if is_float else [8], 8) == 4:
        weights.choice("group_size", [MXFP4_GROUP])
        group.choice("input_activations", [None])
        return _MXFP4
    inputs = group.section("input_activations")
    inputs.choice("type", ["float" if is_float else "int"], "int")
    inputs.choice("num_bits", [8], 8)
    inputs.choice("symmetric", [True], True)
    strategy = weights.choice(
        "strategy", ("tensor", "channel", "block") if is_float else ("tensor", "channel")
    )
    if strategy == "block":
        weights.choice("block_structure", [[BLOCK, BLOCK]])
        inputs.choice("group_size", [BLOCK])
        return _BLOCK_FP8
    dynamic = inputs.flag("dynamic")
    shared_by = inputs.choice("strategy", ("token", "tensor") if dynamic else ["tensor"])
    return Format("fp8" if is_float else "int8", strategy, shared_by if dynamic else "static")
