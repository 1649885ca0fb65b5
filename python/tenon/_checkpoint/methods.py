"""Reads the quantisation settings that each tool writes.

Settings that are broken raise ValueError. Sound ones for which Tenon has no kernel give a `Format` that
names them.
"""

import fnmatch
import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers.quantizers.quantizers_utils import should_convert_module

from tenon._checkpoint.fields import Fields
from tenon._checkpoint.files import Files, text_fields
from tenon._checkpoint.formats import (
    BLOCK_FP8,
    FP8_CACHE,
    MXFP4,
    NVFP4,
    PLAIN,
    Format,
    Quantization,
    fp8_weights,
    integers,
)
from tenon._limits import BLOCK

SETTINGS_KEYS = "quantization_config", "compression_config", "quantization"  # The last is MLX's.
_MODELOPT_FILE = "hf_quant_config.json"
_MODELOPT_FORMATS = {
    "none": PLAIN,
    "fp8": Format("fp8", "tensor", "static"),
    "fp8_per_channel_per_token": Format("fp8", "channel", "token"),
    "fp8_pb_wo": BLOCK_FP8,
    "fp8_block_scales": BLOCK_FP8,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}
_UNPACKED = "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"
_IN_WORDS = "pack-quantized", "mixed-precision", "dense"
_ACT_ORDER = Format("weights in act-order")


def read_quantization(files: Files) -> Quantization:
    """Read the settings from the config or its text model's, or else from older ModelOpt's own file."""
    owners = files.config, text_fields(files.config)
    found = (owner.section(key) for key in SETTINGS_KEYS for owner in owners if owner.get(key))
    settings = next(found, None)
    if settings is None:
        settings = files.json(_MODELOPT_FILE)
        return Quantization() if settings is None else _modelopt(settings)
    if "quant_algo" in settings or "quantization" in settings:
        is_partial = settings.get("quant_algo") == "MIXED_PRECISION" and "quantized_layers" not in settings
        return _modelopt((is_partial and files.json(_MODELOPT_FILE)) or settings)
    if "quant_method" not in settings and (bits := settings.get("bits")):
        return _everywhere(Format(f"{bits}-bit integer weights"))
    if "quant_method" not in settings and (settings.get("load_in_8bit") or settings.get("load_in_4bit")):
        return _everywhere(Format("bitsandbytes"))
    if "expert_dtype" in files.config:  # DeepSeek-V4 has it beside the settings.
        settings.values.setdefault("expert_dtype", files.config.get("expert_dtype"))
    method = settings.name("quant_method").replace("_", "-")
    if method.startswith("modelopt"):
        return _modelopt(files.json(_MODELOPT_FILE) or settings)
    if method in _METHODS:
        return _METHODS[method](settings)
    return _everywhere(Format(settings.get("quant_method")))._replace(**_unconverted(settings))


def _everywhere(format: Format) -> Quantization:
    return Quantization(format, format)


def _patterns(settings: Fields, *keys: str) -> list[str]:
    for key in keys:
        for pattern in settings.names(key):
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                settings.refuse(key, f"regular expressions, but in {pattern!r}: {error}")
    return [pattern for key in keys for pattern in settings.names(key)]


def _has_parts(name: str, pattern: str) -> bool:
    """A pattern is a regular expression after "re:", or else a run of the name's parts, with wildcards."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    if "*" in pattern:
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
    return f".{pattern}." in f".{name}."


def _is_unconverted(name: str, pattern: str) -> bool:
    """transformers also takes bare regular expressions. Its older versions let one end within a word."""
    with suppress(re.error):
        if re.search(r"[\\(\[+|$^]|\.\*", pattern) and not should_convert_module(name, [rf"{pattern}\b"]):
            return True
    return _has_parts(name, pattern)


def _unconverted(settings: Fields) -> dict[str, Any]:
    keys = "modules_to_not_convert", "ignored_layers", "ignore"
    return {"ignored": _patterns(settings, *keys), "matches": _is_unconverted}


def _cache_format(settings: Fields) -> Format:
    if "kv_cache_scheme" not in settings:
        return PLAIN
    if isinstance(settings.get("kv_cache_scheme"), str):
        return _named_cache_format(settings.name("kv_cache_scheme"))
    cache = settings.section("kv_cache_scheme")
    kind, strategy = _number_type(cache), cache.name("strategy", "tensor")
    if (kind, strategy) == ("fp8", "tensor"):
        return FP8_CACHE
    return Format(f"an {kind} KV cache with a scale for each {strategy}")


def _named_cache_format(name: str) -> Format:
    return {"none": PLAIN, "fp8": FP8_CACHE}.get(name, Format(f"a KV cache in {name.upper()}"))


def _eight_bit(codes: str, weights: str, inputs: str) -> Format:
    """`weights` and `inputs` say what shares a scale, in Tenon's words if it has the like."""
    # As in vLLM, blocks take a dynamic scale for each group even if the settings say for each token.
    if (codes, weights) == ("fp8", f"block of {[BLOCK, BLOCK]}") and inputs in (f"group of {BLOCK}", "token"):
        return BLOCK_FP8
    if weights in ("tensor", "channel") and inputs in ("static", "tensor", "token"):
        return Format(codes, weights, inputs)  # type: ignore[arg-type]
    return Format(f"{codes} with a scale for each {weights} of the weights and each {inputs} of the inputs")


def _block(settings: Fields, key: str) -> list[int] | None:
    if not (block := settings.get(key)):
        return None
    if not isinstance(block, list) or len(block) != 2 or not all(type(x) in (int, float) for x in block):
        settings.refuse(key, "two whole numbers")
    return list(map(int, block))


def _fp8(settings: Fields) -> Quantization:
    static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    format = Format("fp8", "tensor", "static" if static else "tensor")
    if block := _block(settings, "weight_block_size"):
        rows, columns = block
        format = _eight_bit(
            "fp8", f"block of {[rows, columns]}", "tensor" if static else f"group of {columns}"
        )
    if "e4m3" not in (flavour := settings.name("fmt", "e4m3")):
        format = Format(f"fp8 in {flavour}")
    stored = settings.name("store_dtype", settings.name("expert_dtype", "fp8"))
    experts = {"fp8": format, "mxfp4": MXFP4, "fp4": MXFP4}.get(stored, Format(f"experts in {stored}"))
    return Quantization(format, experts, cache=_cache_format(settings), **_unconverted(settings))


def _fbgemm(settings: Fields) -> Quantization:
    format = Format("fp8", "channel", "token")
    capped = format._replace(cap=settings.number("activation_scale_ub", 1200))
    return Quantization(capped, format, **_unconverted(settings))


def _mxfp4(settings: Fields) -> Quantization:
    return Quantization(PLAIN, MXFP4, **_unconverted(settings))


def _group_size(settings: Fields, key: str, default: int | None) -> int | None:
    size = settings.get(key, default)
    return None if size in (None, -1) else settings.count(key, default)


def _awq(settings: Fields) -> Quantization:
    """Its tensors always hold zero points, even if they are all 8."""
    group = _group_size(settings, settings.first_of("group_size", "q_group_size"), 128)
    format = integers(settings.count(settings.first_of("bits", "w_bit"), 4), group, True, "awq")
    layouts = [settings.name(key, "gemm").rpartition(".")[2] for key in ("version", "format")]
    layouts += ["llm-awq"] * (settings.name("backend", "autoawq") == "llm-awq")
    if layout := next((x for x in layouts if x != "gemm"), None):
        format = Format(f"AWQ stored for {layout}")
    return Quantization(format, format, **_unconverted(settings))


def _gptq(settings: Fields) -> Quantization:
    """Each key of `dynamic` is a regular expression: "-:" leaves layers out, and others change settings."""
    format, rules, targets = _gptq_format(settings), settings.section("dynamic", {}), []
    for rule in rules.values:
        pattern = rule[2:] if rule.startswith(("+:", "-:")) else rule
        try:
            re.compile(pattern)
        except re.error as error:
            settings.refuse("dynamic", f"regular expressions, but in {rule!r}: {error}")
        left_out = rule.startswith("-:")
        targets.append((pattern, PLAIN if left_out else _gptq_format(settings | rules.section(rule, {}))))
    listed = settings.flattened("modules_in_block_to_quantize")
    named = [*listed, *["lm_head"] * settings.flag("lm_head")]
    targets += [(rf"(.*\.)?{re.escape(name)}$", format) for name in named]
    return Quantization(
        PLAIN if listed else format, format, targets, matches=lambda name, rule: bool(re.match(rule, name))
    )


def _gptq_format(settings: Fields) -> Format:
    layout = settings.name(settings.first_of("checkpoint_format", "format"), "gptq")
    layout = "marlin" if settings.flag("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2"):
        return Format(f"GPTQ stored for {layout}")
    if (word := settings.name("pack_dtype", "int32")) != "int32":
        return Format(f"GPTQ in words of {word}")
    group = _group_size(settings, "group_size", 128)
    if settings.flag("desc_act") and group and not settings.flag("static_groups"):
        return _ACT_ORDER
    zeros = not settings.flag("sym", True)
    return integers(settings.count("bits"), group, zeros, "gptq" if layout == "gptq" else "gptq_v2")


def _modelopt(settings: Fields) -> Quantization:
    def format_in(section: Fields, default: str | None = None) -> Format:
        algorithm = section.name("quant_algo", default)
        if _MODELOPT_FORMATS.get(algorithm) == NVFP4:
            if "weight_scale_encoding" in section:
                return Format(f"NVFP4 with its scales in {section.name('weight_scale_encoding')}")
            return _fp4(section.count("group_size", NVFP4.group), NVFP4)
        return _MODELOPT_FORMATS.get(algorithm, Format(algorithm.upper()))

    settings = settings.section("quantization") if "quantization" in settings else settings
    if "quant_algo" not in settings.values:  # It is null if only the cache is quantised.
        settings.refuse("quant_algo", "a name")
    format, layers = format_in(settings, "none"), settings.section("quantized_layers", {})
    format = PLAIN if format.codes == "MIXED_PRECISION" and layers.values else format
    targets = [(name, format_in(layers.section(name))) for name in layers]
    cache = _named_cache_format(settings.name("kv_cache_quant_algo", "none"))
    ignored = _patterns(settings, "exclude_modules", "ignore")
    return Quantization(
        format, format, targets, ignored, _has_parts, _cache_format(settings) if cache == PLAIN else cache
    )


def _quark(settings: Fields) -> Quantization:
    layers = settings.section("layer_quant_config", {})
    targets = [(name, _quark_format(layers.section(name))) for name in layers]
    by_type = settings.section("layer_type_quant_config", {})
    shared = by_type.section("Linear") if "Linear" in by_type else settings.section("global_quant_config")
    format, ignored = _quark_format(shared), _patterns(settings, "exclude")
    has_fp8_cache = settings.section("export", {}).names("kv_cache_group")
    return Quantization(format, format, targets, ignored, _has_parts, FP8_CACHE if has_fp8_cache else PLAIN)


def _quark_format(layer: Fields) -> Format:
    if "weight" not in layer:
        return PLAIN
    if not all(isinstance(layer.get(side, {}), dict) for side in ("weight", "input_tensors")):
        return Format("Quark's quantisation in stages")
    weights, inputs = layer.section("weight"), layer.section("input_tensors", {})
    kinds = weights.name("dtype"), inputs.name("dtype", "16-bit")
    if kinds not in (("fp8_e4m3",) * 2, ("int8",) * 2):
        return Format(f"Quark's {kinds[0]} weights with {kinds[1]} inputs")
    if kinds[0] == "int8" and not (weights.flag("symmetric", True) and inputs.flag("symmetric", True)):
        return Format("int8 with zero points")
    of_weights, of_inputs = (side.name("qscheme").removeprefix("per_") for side in (weights, inputs))
    of_weights += f" of {weights.get('block_size')}" if of_weights == "block" else ""
    of_inputs = {"channel": "token", "group": f"group of {inputs.get('group_size')}"}.get(
        of_inputs, of_inputs
    )
    of_inputs = _input_sharing(of_inputs, inputs.flag("is_dynamic"))
    return _eight_bit(kinds[0].removesuffix("_e4m3"), of_weights, of_inputs)


def _input_sharing(sharing: str, dynamic: bool) -> str:
    return sharing if dynamic else "static" if sharing == "tensor" else f"fixed {sharing}"


def _library(module: str) -> Any:
    try:
        return importlib.import_module(f"compressed_tensors.{module}")
    except ImportError as error:
        raise ImportError(
            "this checkpoint's settings need compressed-tensors: pip install 'tenon-kernels[transformers]'"
        ) from error


def _is_target(name: str, pattern: str) -> bool:
    return bool(_library("utils.match").match_name(name, pattern))


def _compressed_tensors(settings: Fields) -> Quantization:
    if settings.get("transform_config"):
        return _everywhere(Format("compressed-tensors' transforms"))
    if (sparsity := settings.section("sparsity_config", {}).name("format", "dense")) != "dense":
        return _everywhere(Format(sparsity))
    groups = settings.section("config_groups", {})
    targets: dict[str, Format] = {}
    for name in groups:
        group = _group(groups, name)
        format = _group_format(group, group.name("format", settings.name("format", "dense")))
        targets |= dict.fromkeys(_patterns(group, "targets") or ["Linear"], format)
    linear = targets.pop("Linear", PLAIN)
    by_name = sorted(targets.items(), key=lambda target: (target[0].startswith("re:"), target[0]))
    ignored = _patterns(settings, "ignore")
    return Quantization(linear, linear, by_name, ignored, _is_target, _cache_format(settings))


def _group(groups: Fields, name: str) -> Fields:
    """A group is spelt out, or else it is the name of a preset with a list of targets."""
    if not isinstance(groups.get(name), list):
        return groups.section(name)
    presets = _library("quantization")
    if not presets.is_preset_scheme(name):
        groups.refuse(name, "an object, as that is not the name of a preset")
    return Fields(presets.preset_name_to_scheme(name, groups.names(name)).model_dump(mode="json"))


def _number_type(side: Fields) -> str:
    kind = side.name("type", "int")
    return f"{'fp' if kind == 'float' else kind}{side.count('num_bits', 8)}"


def _sharing(side: Fields) -> str:
    size = side.get("group_size")
    strategy = side.name("strategy", "tensor" if size is None else "channel" if size == -1 else "group")
    extent = {"block": side.get("block_structure"), "group": size}.get(strategy)
    return strategy if extent is None else f"{strategy} of {extent}"


def _fp4(group: int, *known: Format) -> Format:
    return next((format for format in known if format.group == group), Format(f"fp4 in groups of {group}"))


def _weight_only(weights: Fields, codes: str, packing: str) -> Format:
    strategy, zeros = _sharing(weights).partition(" ")[0], not weights.flag("symmetric", True)
    if codes == "fp8" and not zeros and packing in _UNPACKED:
        return fp8_weights(strategy, _block(weights, "block_structure"))
    if not codes.startswith("int") or packing not in _IN_WORDS:
        return Format(f"{codes} weights{' with zero points' * zeros} stored as {packing}")
    if strategy not in ("group", "channel"):
        return Format(f"{codes} with 16-bit inputs and a scale for each {_sharing(weights)}")
    if strategy == "group" and str(weights.get("actorder")).lower() in ("true", "group", "dynamic"):
        return _ACT_ORDER
    group = weights.count("group_size") if strategy == "group" else None
    return integers(weights.count("num_bits", 8), group, zeros)


def _group_format(group: Fields, packing: str) -> Format:
    if not group.get("weights"):
        return PLAIN
    weights, inputs = group.section("weights"), group.section("input_activations", {})
    codes, input_codes = _number_type(weights), _number_type(inputs) if inputs.values else "16-bit"
    if codes == "fp4":  # As in the plugin, fp4 takes 16-bit inputs whatever the checkpoint says of them.
        return _fp4(weights.count("group_size"), MXFP4, NVFP4)
    if not inputs.values and not group.get("output_activations"):
        return _weight_only(weights, codes, packing)
    if codes != input_codes or codes not in ("int8", "fp8"):
        return Format(f"{codes} weights with {input_codes} inputs")
    if not (weights.flag("symmetric", True) and inputs.flag("symmetric", True)):
        return Format(f"{codes} with zero points")
    if group.get("output_activations"):
        return Format(f"{codes} with quantised outputs")
    format = _eight_bit(codes, _sharing(weights), _input_sharing(_sharing(inputs), inputs.flag("dynamic")))
    return format if packing in _UNPACKED or format.is_lacking else Format(f"{codes} stored as {packing}")


_METHODS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": _fbgemm,
    "mxfp4": _mxfp4,
    "gpt-oss-mxfp4": _mxfp4,
    "quark": _quark,
}
