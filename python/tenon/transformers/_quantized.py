"""Linear layers in 8 bits, and the quantising of a model's 16-bit ones."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

import tenon
from tenon.transformers._weights import page_out

BLOCK = 128
Group = Literal["tensor", "token"] | int
SchemeName = Literal["int8", "fp8", "fp8-tensor", "fp8-block"]

# What shares a scale, in the inputs and the weights alike. A weight's "token" is its output channel.
GROUPS: dict[str, Group] = {"int8": "token", "fp8": "token", "fp8-tensor": "tensor", "fp8-block": BLOCK}


class QuantizedLinear(nn.Module):
    """Holds what is left of an `nn.Linear`. The decoder reads it and never calls it.

    `weight.scales` has one element, one for each row, or (if `input_group` is BLOCK) one for each block.
    An `input_scale` is the static scale of the inputs, whose group is then "tensor".
    """

    def __init__(
        self,
        weight: tenon.Quantized,
        bias: Tensor | None,
        input_group: Group,
        input_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.codes.shape
        self.input_group, self.input_scale = input_group, input_scale
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self._hold(weight)

    def _hold(self, weight: tenon.Quantized) -> None:
        codes, scales = weight
        if self.input_group != BLOCK:  # A scale for each row lets layers with different scales be fused.
            scales = scales.reshape(-1, 1).expand(self.out_features, 1)
        self.code_type = codes.dtype
        # As integers, the codes are safe from `half()` and the like.
        self.codes = nn.Parameter(codes.view(torch.int8), requires_grad=False)
        scales = scales.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def suit_device(self) -> None:
        """Take the fp8 flavour of the device's back end, without changing a value."""
        backend = _backend(self.codes.device)
        if self.code_type in (torch.int8, backend.fp8) or backend.name.startswith("cpu"):
            return  # The CPU back ends take both flavours.
        self._hold(
            tenon.convert_fp8(tenon.Quantized(self.codes.view(self.code_type), self.scales), backend.fp8)
        )
        if self.input_scale is not None:
            self.input_scale *= 2 if backend.fp8 == torch.float8_e4m3fnuz else 0.5

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the scales move to another device, but not to another type."""

        def convert(x: Tensor) -> Tensor:
            return fn(x.view(torch.int32)).view(torch.float32) if x is self.scales else fn(x)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def forward(self, _x: Tensor) -> Tensor:
        raise ValueError("forward: a quantised layer is called alone, expected a call of the whole model")

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.code_type}, input_group={self.input_group}"


def _backend(device: torch.device) -> tenon.Backend:
    """Return the back end that this thread's calls on `device` go to."""
    x = torch.empty((1, 8), dtype=torch.bfloat16, device=device)
    name = tenon.plan(tenon.linear, x, x).backend
    return next(backend for backend in tenon.backends() if backend.name == name)


def is_quantized(stack: nn.Module) -> bool:
    """Say whether any of the stack's layers is quantised."""
    return any(isinstance(module, QuantizedLinear) for module in stack.modules())


def has_scheme(stack: nn.Module, name: str) -> bool:
    """Say whether every quantised layer is of the named scheme."""
    wanted = (name == "int8", GROUPS[name], None)
    return all(
        (layer.code_type == torch.int8, layer.input_group, layer.input_scale) == wanted
        for layer in stack.modules()
        if isinstance(layer, QuantizedLinear)
    )


def linear_names(stack: Any) -> list[str]:
    """Return the names, within the stack, of the decoder layers' 16-bit linear layers."""
    return [name for name, module in stack.layers.named_modules(prefix="layers") if type(module) is nn.Linear]


def check_weights(stack: Any) -> None:
    """Raise ValueError for a weight that is not finite, which its codes would hide."""
    for name in linear_names(stack):
        if not torch.stack(stack.get_submodule(name).weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"accelerate: model.{name}.weight holds NaN or infinity, expected finite values")


def quantize_layers(stack: Any, scheme: str) -> None:
    """Replace the decoder layers' linear layers one by one, so that memory falls as it goes."""
    dtype = torch.int8 if scheme == "int8" else _backend(stack.norm.weight.device).fp8
    group = GROUPS[scheme]
    for name in linear_names(stack):
        layer = stack.get_submodule(name)
        weight = layer.weight.detach().contiguous()
        if group == BLOCK:
            quantized = _quantize_blocks(weight, dtype)
        else:
            quantized = tenon.quantize(weight, tenon.Scheme(dtype, group))
        stack.set_submodule(name, QuantizedLinear(quantized, layer.bias, group).eval())
        page_out(weight)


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
