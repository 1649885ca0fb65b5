"""Quantises the 16-bit linear layers and experts of a model."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

import tenon
from tenon._limits import BLOCK, MXFP4_GROUP
from tenon.ops.quant import ScaleRule
from tenon.transformers._architectures import EXPERTS
from tenon.transformers._moe import expert_matrices
from tenon.transformers._quantized import (
    CodedLinear,
    Group,
    PackedLinear,
    QuantizedExperts,
    QuantizedLinear,
    fp8_type,
)
from tenon.transformers._weights import page_out

SchemeName = Literal["int8", "fp8", "fp8-tensor", "fp8-block", "mxfp4", "int4"]

# What shares a scale, in the inputs and the weights alike. A weight's "token" is its output channel.
_GROUPS: dict[str, Group] = {"int8": "token", "fp8": "token", "fp8-tensor": "tensor", "fp8-block": BLOCK}
_INT4_GROUP = 128
# The schemes whose inputs stay in 16 bits: a packed weight's format and group, and whether it has zero points
_PACKED = {"mxfp4": ("fp4", MXFP4_GROUP, False), "int4": ("int4", _INT4_GROUP, True)}

# Latent attention applies this layer's weight along its rows and along its columns. So it is quantised only
# as `batched_linear` takes it: to fp8, with one scale.
MLA_UP = ".kv_b_proj"


def weight_holders(stack: Any) -> list[str]:
    """Return the names, within the stack, of the decoder layers' 16-bit linear layers and experts."""
    modules = stack.layers.named_modules(prefix="layers")
    return [name for name, module in modules if type(module) in (nn.Linear, *EXPERTS)]


def modules_to_quantize(stack: Any, scheme: str) -> list[str]:
    """Return the `weight_holders` that the scheme covers. Raise ValueError if it cannot be applied."""
    if not _has_scheme(stack, scheme):
        raise ValueError(
            f"accelerate: quantize is {scheme!r} but the model is already quantised in another way, "
            "expected a model with its 16-bit weights"
        )
    names = weight_holders(stack)
    if scheme in ("int8", "int4"):
        names = [name for name in names if not name.endswith(MLA_UP)]
    elif scheme == "mxfp4":
        if not any(type(module) in (*EXPERTS, QuantizedExperts) for module in stack.modules()):
            raise ValueError("accelerate: quantize is 'mxfp4', expected it only for a model with experts")
        names = [name for name in names if name.endswith(".experts")]
    for name in names:
        _check_weights(f"model.{name}", stack.get_submodule(name), scheme)
    return names


def _has_scheme(stack: nn.Module, scheme: str) -> bool:
    """Say whether every quantised layer is of the named scheme."""
    wanted = _PACKED.get(scheme) or (scheme == "int8", _GROUPS[scheme], None)
    return all(
        _scheme_of(layer) == wanted
        for name, layer in stack.named_modules()
        if isinstance(layer, CodedLinear) and not name.endswith(MLA_UP)
    )


def _scheme_of(layer: Any) -> tuple[object, ...]:
    if isinstance(layer, PackedLinear):
        return layer.format, layer.group, layer.zeros is not None
    return layer.code_type == torch.int8, layer.input_group, layer.input_scale


def _check_weights(name: str, module: Any, scheme: str) -> None:
    for key, weight in module.named_parameters(name):
        # Codes would hide such a value.
        if weight.dim() > 1 and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"accelerate: {key} holds NaN or infinity, expected finite values")
    if scheme == "mxfp4":
        hidden, inner = expert_matrices(module)[1].shape[1:]
        if hidden % MXFP4_GROUP != 0 or inner % MXFP4_GROUP != 0:
            raise ValueError(
                f"accelerate: {name} has hidden size {hidden} and intermediate size {inner}, "
                f"expected multiples of {MXFP4_GROUP} for 'mxfp4'"
            )


def quantize_modules(stack: Any, names: list[str], scheme: str) -> None:
    """Replace the named modules one by one, so that memory falls as it goes."""
    dtype = torch.int8 if scheme == "int8" else fp8_type(stack.norm.weight.device)

    def coded(weight: Tensor, bias: Tensor | None = None) -> CodedLinear:
        if scheme == "int4":
            return PackedLinear(
                tenon.quantize_weight(weight, "int4", group=_INT4_GROUP, zero_points=True), bias
            )
        if scheme == "mxfp4":
            codes, scales = _quantize(weight, torch.float4_e2m1fn_x2, MXFP4_GROUP)
            return PackedLinear(tenon.pack_weight(codes, scales, format="mxfp4"), bias)
        group = _GROUPS[scheme]
        return QuantizedLinear(_quantize(weight, dtype, group), bias, group)

    for name in names:
        module = stack.get_submodule(name)
        quantized: nn.Module
        if type(module) in EXPERTS:
            gate_up, down = map(coded, expert_matrices(module))
            quantized = QuantizedExperts(gate_up, down, module.act_fn)
        elif name.endswith(MLA_UP):
            quantized = QuantizedLinear(_quantize(module.weight.detach(), dtype, "tensor"), None, "token")
        else:
            quantized = coded(module.weight.detach(), module.bias)
        stack.set_submodule(name, quantized.eval())
        for weight in module.parameters():
            page_out(weight.detach())


def _quantize(weight: Tensor, dtype: torch.dtype, group: Group) -> tenon.Quantized:
    """Each matrix of a stack gets its own scales."""
    if weight.dim() == 3:
        codes, scales = zip(*(_quantize(matrix, dtype, group) for matrix in weight), strict=True)
        return tenon.Quantized(_stack(codes), _stack(scales))
    if group == BLOCK:
        return _quantize_blocks(weight.contiguous(), dtype)
    rule: ScaleRule = "even" if dtype == torch.float4_e2m1fn_x2 else "exact"
    return tenon.quantize(weight.contiguous(), tenon.Scheme(dtype, group, rule))


def _stack(parts: tuple[Tensor, ...]) -> Tensor:
    """PyTorch cannot stack every narrow type, so this stacks bytes."""
    return torch.stack([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def _quantize_blocks(weight: Tensor, dtype: torch.dtype) -> tenon.Quantized:
    """Quantise each block of BLOCK x BLOCK as if it were one token."""
    rows, columns = weight.shape
    padded = nn.functional.pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK))
    down, across = padded.shape[0] // BLOCK, padded.shape[1] // BLOCK
    blocks = padded.view(down, BLOCK, across, BLOCK).transpose(1, 2).reshape(-1, BLOCK * BLOCK)
    codes, scales = tenon.quantize(blocks, tenon.Scheme(dtype, "token"))
    codes = codes.view(torch.int8).view(down, across, BLOCK, BLOCK).transpose(1, 2).reshape(padded.shape)
    codes = codes[:rows, :columns].clone(memory_format=torch.contiguous_format)  # Lets go of the padding.
    return tenon.Quantized(codes.view(dtype), scales.view(down, across))
