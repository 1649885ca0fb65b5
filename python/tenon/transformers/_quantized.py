"""The modules that hold quantised linear layers and experts."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from torch import Tensor, nn

import tenon
from tenon._control import backend_of

Group = Literal["tensor", "token"] | int


class QuantizedLinear(nn.Module):
    """Holds what is left of an `nn.Linear`, or of one for each expert. The decoder never calls it.

    `weight.scales` has one element, one for each row, or (if `input_group` is BLOCK) one for each block.
    An `input_scale` is the static scale of the inputs, whose group is then "tensor". With no
    `input_group` the inputs stay in 16 bits, and the weight is MXFP4. Inputs are clipped to an `input_cap`.
    """

    def __init__(
        self,
        weight: tenon.Quantized,
        bias: Tensor | None,
        input_group: Group | None,
        input_scale: float | None = None,
        input_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.codes.shape[-2:]
        self.in_features *= 2 if input_group is None else 1
        self.input_group, self.input_scale, self.input_cap = input_group, input_scale, input_cap
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self._hold(weight)

    def _hold(self, weight: tenon.Quantized) -> None:
        codes, scales = weight
        if isinstance(self.input_group, str):  # A scale for each row lets layers be fused.
            scales = scales.reshape(*codes.shape[:-2], -1, 1).expand(*codes.shape[:-1], 1)
        self.code_type = codes.dtype
        # As integers, the codes are safe from `half()` and the like.
        self.codes = nn.Parameter(codes.view(torch.int8), requires_grad=False)
        scales = scales.view(torch.uint8) if self.input_group is None else scales.float()
        self.scales = nn.Parameter(scales.clone(memory_format=torch.contiguous_format), requires_grad=False)

    def quantized(self) -> tenon.Quantized:
        """Return the codes in their own type, and the scales."""
        return tenon.Quantized(self.codes.detach().view(self.code_type), self.scales.detach())

    def static_scale(self) -> Tensor | None:
        """Return `input_scale` as the operators take it."""
        if self.input_scale is None:
            return None
        return torch.full((1,), self.input_scale, dtype=torch.float32, device=self.codes.device)

    def suit_device(self) -> None:
        """Take the fp8 flavour of the device's back end, without changing a value."""
        backend = backend_of(self.codes.device)
        if self.code_type in (torch.int8, torch.float4_e2m1fn_x2, backend.fp8) or backend.name.startswith(
            "cpu"
        ):
            return  # The CPU back ends take both flavours.
        codes, scales = self.quantized()
        codes, scales = tenon.convert_fp8(tenon.Quantized(codes.flatten(0, -2), scales), backend.fp8)
        self._hold(tenon.Quantized(codes.view(self.codes.shape), scales))
        if self.input_scale is not None:
            self.input_scale *= 2 if backend.fp8 == torch.float8_e4m3fnuz else 0.5

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the scales move to another device, but not to another type."""

        def convert(x: Tensor) -> Tensor:
            is_fp32_scales = x is self.scales and x.is_floating_point()
            return fn(x.view(torch.int32)).view(torch.float32) if is_fp32_scales else fn(x)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def forward(self, _x: Tensor) -> Tensor:
        raise ValueError("forward: a quantised layer is called alone, expected a call of the whole model")

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.code_type}, input_group={self.input_group}"


class QuantizedExperts(nn.Module):
    """Holds what is left of a layer's routed experts: `gate_up` [E, 2I, D] and `down` [E, D, I]."""

    def __init__(self, gate_up: QuantizedLinear, down: QuantizedLinear, act_fn: nn.Module) -> None:
        super().__init__()
        self.gate_up, self.down, self.act_fn = gate_up, down, act_fn

    def forward(self, x: Tensor, *_routing: Tensor) -> Tensor:
        return self.gate_up.forward(x)


def fp8_type(device: torch.device) -> torch.dtype:
    """Return the fp8 flavour of the device's back end."""
    return backend_of(device).fp8


def is_quantized(stack: nn.Module) -> bool:
    """Say whether any of the stack's layers is quantised."""
    return any(isinstance(module, QuantizedLinear) for module in stack.modules())
