"""Linear layers with the same input, fused into as few products as their format allows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

import tenon
from tenon._limits import BLOCK
from tenon.ops.activation import Activation
from tenon.ops.packed import STRIP_ROWS
from tenon.transformers._quantized import PackedLinear, QuantizedLinear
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
    if isinstance(layers[0], PackedLinear):
        return WeightOnlyLinear(layers)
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

    def gated(self, x: Input, activation: Activation, out: Tensor) -> Tensor:
        """Return the activation of the product's two halves."""
        assert isinstance(x, Tensor)
        return tenon.gated_linear(x, self._weight, self._bias, activation, out=out)


class _Product(NamedTuple):
    weight: Any
    bias: Tensor | None
    columns: slice


def _products(layers: Sequence[Any], height: int, join: Callable[[list[Any]], Any]) -> Iterator[_Product]:
    """A weight's rows come `height` at a time, so a layer that ends between two such ends its product too."""
    run, start = [], 0
    for layer in layers:
        run.append(layer)
        if layer.out_features % height != 0 or layer is layers[-1]:
            end = start + sum(each.out_features for each in run)
            yield _Product(join(run), _fuse_biases(run), slice(start, end))
            run, start = [], end


class WeightOnlyLinear:
    """Linear layers with packed weights as one product."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._products = list(_products(layers, STRIP_ROWS, self._join))
        self.width = self._products[-1].columns.stop
        self.scheme: tenon.Scheme | None = None

    @staticmethod
    def _join(run: list[Any]) -> Any:
        parts = zip(*(layer.parts() for layer in run), strict=True)
        fused = [None if each[0] is None else fuse(each) for each in parts]
        return run[0].packed(fused, sum(layer.out_features for layer in run))

    def __call__(self, x: Input, step: Step, out: Tensor) -> Tensor:
        assert isinstance(x, Tensor)
        for weight, bias, columns in self._products:
            tenon.packed_linear(x, weight, bias, out=out if len(self._products) == 1 else out[:, columns])
        return out


class ScaledLinear:
    """8-bit linear layers as one product."""

    def __init__(self, layers: Sequence[Any]) -> None:
        first = layers[0]
        self._input = tenon.Scheme(first.code_type, first.input_group, static_scale=first.static_scale())
        self._cap = first.input_cap
        # The scale of a whole tensor is known only after the operator that makes the tensor.
        needs_whole_input = self._input.group == "tensor" and self._input.static_scale is None
        self.scheme = None if needs_whole_input or self._cap else self._input
        self._products = list(_products(layers, BLOCK if first.input_group == BLOCK else 1, self._join))
        self.width = self._products[-1].columns.stop

    def _join(self, run: list[Any]) -> tenon.Quantized:
        codes = fuse([layer.codes for layer in run]).view(self._input.dtype)
        return tenon.Quantized(codes, fuse([layer.scales for layer in run]))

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
    if not isinstance(layer, QuantizedLinear | PackedLinear):
        return None
    layer.suit_device()
    if isinstance(layer, PackedLinear):
        return layer.format, layer.code_type, layer.group, *(x is None for x in layer.parts())
    return layer.code_type, layer.input_group, layer.input_scale, layer.input_cap


def _fuse_biases(layers: Sequence[Any]) -> Tensor | None:
    given = next((layer.bias for layer in layers if layer.bias is not None), None)
    if given is None:
        return None
    return fuse([given.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers])
