"""The parts of a decoder layer, on Tenon's operators.

Each is built from the transformers module that it stands for and shares that module's weights. They are
plain objects, because calling an `nn.Module` costs as much as a small kernel. To serve another kind of
attention or MLP, add its class to ATTENTIONS or MLPS in `_architectures`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import activations

import tenon
from tenon.ops.activation import Activation
from tenon.transformers._gemm import DenseLinear, Input, make_linear
from tenon.transformers._step import Step


class Attention(Protocol):
    """Maps x [T, hidden] to the like. `cache` has a tensor [blocks, page, *shape] for each cache shape."""

    cache_shapes: Sequence[tuple[int, ...]]
    scheme: tenon.Scheme | None

    def __call__(self, x: Input, step: Step, cache: Sequence[Tensor]) -> Tensor: ...


class Mlp(Protocol):
    """Maps x [T, hidden] to the like. `scheme` is that of the `Linear` which reads x."""

    scheme: tenon.Scheme | None

    def __call__(self, x: Input, step: Step) -> Tensor: ...


def epsilon_of(norm: Any) -> float:
    """Return a norm's epsilon. Llama-4's is `eps` in older versions of transformers."""
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


class Norm:
    """RMSNorm of the residual stream."""

    def __init__(self, module: Any) -> None:
        self._weight = module.weight.detach()
        self._eps = epsilon_of(module)
        self._width = len(self._weight)

    def __call__(self, update: Tensor | None, step: Step) -> Tensor:
        """Add `update` to the residual stream in place, and return the norm of the sum."""
        residual = step.hidden
        out = step.scratch("normed", self._width)
        if update is None:
            tenon.rms_norm(residual, self._weight, self._eps, out=out)
        else:
            tenon.add_rms_norm(update, residual, self._weight, self._eps, out=out, residual_out=residual)
        return out

    def for_linear(self, update: Tensor | None, step: Step, scheme: tenon.Scheme | None) -> Input:
        """The same, quantised in the one launch if there is a scheme."""
        if scheme is None:
            return self(update, step)
        x, residual = (step.hidden, None) if update is None else (update, step.hidden)
        out = step.scratch_quantized(self._width, scheme)
        quantized = tenon.rms_norm_quantize(
            x, self._weight, scheme, self._eps, residual=residual, residual_out=residual, out=out
        )
        assert quantized is not None
        return quantized


class GatedMlp:
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, module: Any, _like: Tensor) -> None:
        self._gate_up = make_linear([module.gate_proj, module.up_proj])
        self._down = make_linear([module.down_proj])
        self.scheme = self._gate_up.scheme
        self._activation = activation_of(module)

    def __call__(self, x: Input, step: Step) -> Tensor:
        return self._down(self._gated(x, step), step, step.scratch("update", self._down.width))

    def _gated(self, x: Input, step: Step) -> Input:
        width, scheme = self._gate_up.width, self._down.scheme
        if scheme is None and isinstance(self._gate_up, DenseLinear):
            return self._gate_up.gated(x, self._activation, step.scratch("gated", width // 2))
        gate_up = self._gate_up(x, step, step.scratch("gate_up", width))
        if scheme is None:
            return tenon.gated_activation(gate_up, self._activation, out=step.scratch("gated", width // 2))
        out = step.scratch_quantized(width // 2, scheme)
        return tenon.gated_activation_quantize(gate_up, scheme, self._activation, out=out)


def activation_of(module: Any) -> Activation:
    """Return the activation of an MLP, or of a layer's experts."""
    return ACTIVATIONS[type(module.act_fn if hasattr(module, "act_fn") else module.activation_fn)]


ACTIVATIONS: dict[type, Activation] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
}
