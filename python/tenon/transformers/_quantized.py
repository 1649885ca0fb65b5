"""The modules that hold quantised linear layers and experts."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import torch
from torch import Tensor, nn

import tenon
from tenon._checkpoint.packing import in_flavour
from tenon._control import backend_of

Group = Literal["tensor", "token"] | int


class CodedLinear(nn.Module):
    """Holds what is left of an `nn.Linear`, or of one for each expert. The decoder never calls it."""

    def __init__(self, out_features: int, in_features: int, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features, self.bias = out_features, in_features, _frozen(bias)

    def forward(self, _x: Tensor) -> Tensor:
        raise ValueError("forward: a quantised layer is called alone, expected a call of the whole model")


class QuantizedLinear(CodedLinear):
    """A layer whose weight and inputs are 8-bit.

    `weight.scales` has one element, one for each row, or (if `input_group` is BLOCK) one for each block.
    An `input_scale` is the static scale of the inputs, whose group is then "tensor". Inputs are clipped to an
    `input_cap`.
    """

    def __init__(
        self,
        weight: tenon.Quantized,
        bias: Tensor | None,
        input_group: Group,
        input_scale: float | None = None,
        input_cap: float | None = None,
    ) -> None:
        super().__init__(weight.codes.shape[-2], weight.codes.shape[-1], bias)
        self.input_group, self.input_scale, self.input_cap = input_group, input_scale, input_cap
        self._hold(weight)

    def _hold(self, weight: tenon.Quantized) -> None:
        codes, scales = weight
        if isinstance(self.input_group, str):  # A scale for each row lets layers be fused.
            scales = scales.reshape(*codes.shape[:-2], -1, 1).expand(*codes.shape[:-1], 1)
        self.code_type = codes.dtype
        # As integers, the codes are safe from `half()` and the like.
        self.codes = nn.Parameter(codes.view(torch.int8), requires_grad=False)
        scales = scales.float().clone(memory_format=torch.contiguous_format)
        self.scales = nn.Parameter(scales, requires_grad=False)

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
        if (flavour := _other_flavour(self.code_type, self.codes.device)) is None:
            return
        codes, scales = self.quantized()
        codes, scales = tenon.convert_fp8(tenon.Quantized(codes.flatten(0, -2), scales), flavour)
        self._hold(tenon.Quantized(codes.view(self.codes.shape), scales))
        if self.input_scale is not None:
            self.input_scale *= 2 if flavour == torch.float8_e4m3fnuz else 0.5

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the scales move to another device, but not to another type."""

        def convert(x: Tensor) -> Tensor:
            return fn(x.view(torch.int32)).view(torch.float32) if x is self.scales else fn(x)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.code_type}, input_group={self.input_group}"


class PackedLinear(CodedLinear):
    """A layer whose weight is packed, and whose inputs stay in 16 bits.

    `half()` and the like reach only 16-bit scales, which must follow the inputs. The rest are integers.
    """

    def __init__(self, weight: tenon.PackedWeight, bias: Tensor | None) -> None:
        super().__init__(weight.n, weight.k, bias)
        self.format, self.group = weight.format, weight.group
        self._hold(weight)

    def _hold(self, weight: tenon.PackedWeight) -> None:
        self.code_type = weight.codes.dtype
        self.codes = nn.Parameter(weight.codes.view(torch.uint8), requires_grad=False)
        self.scales, self.zeros = _frozen(weight.scales), _frozen(weight.zeros)
        self.row_scales = _frozen(None if weight.row_scales is None else weight.row_scales.view(torch.int32))

    def parts(self) -> list[Tensor | None]:
        return [self.codes, self.scales, self.zeros, self.row_scales]

    def packed(self, parts: Sequence[Tensor | None] = (), rows: int = 0) -> tenon.PackedWeight:
        """Return the weight, or one in its format that has these `parts` and `rows`."""
        codes, scales, zeros, row_scales = (None if x is None else x.detach() for x in parts or self.parts())
        assert codes is not None
        row_scales = None if row_scales is None else row_scales.view(torch.float32)
        sizes = self.group, rows or self.out_features, self.in_features
        return tenon.PackedWeight(codes.view(self.code_type), scales, zeros, row_scales, self.format, *sizes)

    def suit_device(self) -> None:
        if (flavour := _other_flavour(self.code_type, self.codes.device)) is not None:
            self._hold(in_flavour(self.packed(), flavour))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.format}, group={self.group}"


class QuantizedExperts(nn.Module):
    """Holds what is left of a layer's routed experts: `gate_up` [E, 2I, D] and `down` [E, D, I]."""

    def __init__(self, gate_up: CodedLinear, down: CodedLinear, act_fn: nn.Module) -> None:
        super().__init__()
        self.gate_up, self.down, self.act_fn = gate_up, down, act_fn

    def forward(self, x: Tensor, *_routing: Tensor) -> Tensor:
        return self.gate_up.forward(x)


def _frozen(x: Tensor | None) -> nn.Parameter | None:
    return None if x is None else nn.Parameter(x.detach(), requires_grad=False)


def _other_flavour(codes: torch.dtype, device: torch.device) -> torch.dtype | None:
    """Return the fp8 flavour that the codes must change to, if any. The CPU back ends take both."""
    backend = backend_of(device)
    suits = not codes.is_floating_point or codes == backend.fp8 or backend.name.startswith("cpu")
    return None if suits else backend.fp8


def fp8_type(device: torch.device) -> torch.dtype:
    """Return the fp8 flavour of the device's back end."""
    return backend_of(device).fp8


def is_quantized(stack: nn.Module) -> bool:
    """Say whether any of the stack's layers is quantised."""
    return any(isinstance(module, CodedLinear) for module in stack.modules())
