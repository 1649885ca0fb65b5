"""Linear layers with the same input, fused into as few products as their format allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

import tenon
from tenon._limits import BLOCK
from tenon.transformers._quantized import QuantizedLinear
from tenon.transformers._step import Step
from tenon.transformers._weights import fuse, is_shared

Input = Tensor | tenon.Quantized


class Linear(Protocol):
    """One or more linear layers with the same input, and their outputs side by side.

    The input is 16-bit. If there is a `scheme`, the operator that makes the input may quantise it so instead.
    """

    width: int
    scheme: tenon.Scheme | None

    def __call__(self, x: Input, step: Step, out: Tensor) -> Tensor: ...


def make_linear(layers: Sequence[Any]) -> Linear:
    """Return the product that stands for these modules, and shares their weights."""
    formats = {_input_format(layer) for layer in layers}
    if len(formats) > 1 or (len(layers) > 1 and any(map(is_shared, layers))):
        return MixedLinear(layers)
    return DenseLinear(layers) if formats == {None} else ScaledLinear(layers)


class DenseLinear:
    """16-bit linear layers as one product."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._weight = fuse([layer.weight for layer in layers])
        self._bias = _fuse_biases(layers)
        self.width = len(self._weight)
        self.scheme: tenon.Scheme | None = None

    def __call__(self, x: Input, step: Step, out: Tensor) -> Tensor:
        assert isinstance(x, Tensor)
        return tenon.linear(x, self._weight, self._bias, out=out)


class _Product(NamedTuple):
    weight: tenon.Quantized
    bias: Tensor | None
    columns: slice


class ScaledLinear:
    """8-bit linear layers as one product. A layer that ends inside a block ends its product too."""

    def __init__(self, layers: Sequence[Any]) -> None:
        first = layers[0]
        self._input = tenon.Scheme(first.code_type, first.input_group, static_scale=first.static_scale())
        self._cap = first.input_cap
        # The scale of a whole tensor is known only after the operator that makes the tensor.
        needs_whole_input = self._input.group == "tensor" and self._input.static_scale is None
        self.scheme = None if needs_whole_input or self._cap else self._input

        runs: list[list[QuantizedLinear]] = [[]]
        for layer in layers:
            runs[-1].append(layer)
            if layer.input_group == BLOCK and layer.out_features % BLOCK != 0:
                runs.append([])
        self._products: list[_Product] = []
        self.width = 0
        for run in filter(None, runs):
            codes = fuse([layer.codes for layer in run]).view(self._input.dtype)
            weight = tenon.Quantized(codes, fuse([layer.scales for layer in run]))
            columns = slice(self.width, self.width + len(codes))
            self._products.append(_Product(weight, _fuse_biases(run), columns))
            self.width = columns.stop

    def __call__(self, x: Input, step: Step, out: Tensor) -> Tensor:
        if isinstance(x, Tensor):
            x = x.clamp(-self._cap, self._cap) if self._cap else x
            x = tenon.quantize(x, self._input, out=step.scratch_quantized(x.shape[1], self._input))
        for weight, bias, columns in self._products:
            tenon.scaled_linear(x, weight, bias, out=out if len(self._products) == 1 else out[:, columns])
        return out


class MixedLinear:
    """Linear layers whose formats differ, or whose weights others share, as a product for each."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._parts = [make_linear([layer]) for layer in layers]
        self._widths = [part.width for part in self._parts]
        self.width = sum(self._widths)
        self.scheme: tenon.Scheme | None = None

    def __call__(self, x: Input, step: Step, out: Tensor) -> Tensor:
        for part, columns in zip(self._parts, out.split_with_sizes(self._widths, 1), strict=True):
            part(x, step, columns)
        return out


def _input_format(layer: Any) -> object:
    if not isinstance(layer, QuantizedLinear):
        return None
    layer.suit_device()
    return layer.code_type, layer.input_group, layer.input_scale, layer.input_cap


def _fuse_biases(layers: Sequence[Any]) -> Tensor | None:
    given = next((layer.bias for layer in layers if layer.bias is not None), None)
    if given is None:
        return None
    return fuse([given.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers])
