"""Writes checkpoints with 4- or 8-bit weights and 16-bit inputs, as each tool lays them out.

compressed-tensors writes its own formats, and says what their codes stand for.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from tests.transformers.checkpoints import PARTS

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The column in each nibble of a word


class Tool(NamedTuple):
    """`write` maps a matrix to its tensors and their values. `label` is Tenon's name for the format."""

    label: str
    settings: dict
    write: Callable
    experts_only: bool = False


def words(codes, bits, order=slice(None)):
    """Pack each row, by a sum, so that a code of -1 borrows from the next."""
    runs = codes.long().unflatten(1, (-1, 32 // bits))[..., order]
    return (runs * 2 ** torch.arange(0, 32, bits)).sum(2).int()


def integers(weight, bits, group, symmetric):
    """Return codes, scales and zero points, and their values. Some zero points are the extreme codes."""
    top, k = 2**bits - 1, weight.shape[1]
    groups = pad(weight.float(), (0, -k % group)).unflatten(1, (-1, group))
    scales = (2 * groups.abs().amax(2, keepdim=True) / top).to(weight.dtype)
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.arange(zeros.numel()).view_as(zeros) % 5 - 2
        zeros[9], zeros[11] = 0, top
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    values = (codes - zeros) * scales
    return codes.flatten(1)[:, :k], scales[..., 0], zeros[..., 0], values.flatten(1)[:, :k]


def awq(group):
    def write(weight):
        codes, scales, zeros, values = integers(weight, 4, group, symmetric=False)
        packed = {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER)}
        return packed | {"scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Tool(f"int4 16-bit/{group} with zero points", settings, write)


def gptq(bits, group, sym, version="gptq"):
    def write(weight):
        size = weight.shape[1] if group == -1 else group
        codes, scales, zeros, values = integers(weight, bits, size, sym)
        packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(version == "gptq"), bits)}
        more = {"g_idx": torch.arange(weight.shape[1]).int() // size, "bias": weight.new_zeros(len(weight))}
        return packed | {"scales": scales.T} | more, values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": False}
    label = f"int{bits} 16-bit/{'channel' if group == -1 else group}{'' if sym else ' with zero points'}"
    return Tool(label, settings | {"checkpoint_format": version}, write)


def compress(layout, settings, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    args, (n, k), state = scheme.weights, weight.shape, {"weight": weight.float()}
    tile = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}.get(args.strategy, (1, args.group_size))
    tiles = state["weight"].unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(tiles.min(), tiles.max()).view(1)
    scales, zeros = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), args, state.get("weight_global_scale")
    )
    scales = scales.to(weight.dtype).float()
    state["weight_scale"] = scales.view(1) if args.strategy == "tensor" else scales
    state |= {} if args.symmetric else {"weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(layout)
    with torch.compiler.set_stance(
        "force_eager"
    ):  # It would compile its fp4 casts, which takes half a minute.
        stored = compressor.compress(state, scheme)
        if args.strategy == "block":  # Older releases' `decompress` guesses the block from the shapes.
            return stored, dequantize(stored["weight"], scales, args=args)
        return stored, compressor.decompress(stored, scheme)["weight"].float()


def compressed(label, layout, experts_only=False, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"} | weights
    group = {"targets": ["re:.*experts.*" if experts_only else "Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}
    settings["ignore"] = ["lm_head", "re:.*mlp.gate$", *["re:.*shared_experts.*"] * experts_only]
    return Tool(label, settings, functools.partial(compress, layout, weights), experts_only)


def fp8(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, **more}
    return compressed(f"fp8 16-bit/{strategy}", "float-quantized", **weights)


NVFP4 = compressed(
    "nvfp4",
    "nvfp4-pack-quantized",
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype="torch.float8_e4m3fn",
)


def write_modelopt(weight):
    """The same codes under other names, with a global scale that multiplies."""
    stored, values = NVFP4.write(weight)
    tensors = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    return tensors | {
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }, values


TOOLS = {
    "awq": awq(64),
    "gptq": gptq(4, 128, sym=True),
    "gptq-zeros": gptq(4, 32, sym=False),
    "gptq-v2-zeros": gptq(4, 64, sym=False, version="gptq_v2"),
    "gptq-int8": gptq(8, -1, sym=True),
    "gptq-int8-zeros": gptq(8, 128, sym=False),
    "w4a16": compressed("int4 16-bit/128", "pack-quantized", group_size=128),
    "w4a16-zeros": compressed(
        "int4 16-bit/64 with zero points", "pack-quantized", group_size=64, symmetric=False
    ),
    "w4a16-experts": compressed("int4 16-bit/32", "pack-quantized", experts_only=True, group_size=32),
    "w8a16-zeros": compressed(
        "int8 16-bit/channel with zero points",
        "pack-quantized",
        num_bits=8,
        strategy="channel",
        symmetric=False,
    ),
    "mxfp4-a16": compressed(
        "mxfp4", "mxfp4-pack-quantized", type="float", group_size=32, scale_dtype="torch.uint8"
    ),
    "nvfp4": NVFP4,
    "modelopt": Tool(
        "nvfp4",
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": ["lm_head", "*.mlp.gate"],
        },
        write_modelopt,
    ),
    "fp8-a16": fp8("channel"),
    "fp8-a16-tensor": fp8("tensor"),
    "fp8-a16-block": fp8("block", block_structure=[128, 128]),
}


@torch.no_grad()
def quantised_tensors(model, tool, more=()):
    """Round the decoder layers and any `more` in place, and return all the tensors, with experts apart."""
    tensors, matrices = model.state_dict(), {name: model.get_submodule(name).weight for name in more}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if name.endswith(".experts"):
            gate_up, down = (tensors.pop(f"{name}.{key}") for key in ("gate_up_proj", "down_proj"))
            gate_up, down = (gate_up.mT, down.mT) if "feed_forward" in name else (gate_up, down)
            for part, stack in zip(PARTS, (*gate_up.chunk(2, 1), down), strict=True):
                matrices |= {f"{name}.{e}.{part}": matrix for e, matrix in enumerate(stack)}
        elif type(module) is torch.nn.Linear and not tool.experts_only:
            matrices[name] = module.weight
    for name, matrix in matrices.items():
        stored, values = tool.write(matrix)
        tensors.pop(f"{name}.weight", None)
        tensors = {f"{name}.{part}": x for part, x in stored.items()} | tensors
        matrix.copy_(values)
    return tensors
