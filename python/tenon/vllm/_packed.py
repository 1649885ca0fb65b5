"""What linear layers and experts with weight-only formats share: which Tenon takes, and how it keeps them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

import tenon
from tenon._checkpoint.formats import MXFP4, NVFP4, Format, integers
from tenon._checkpoint.packing import Stored, by_row, in_flavour
from tenon.vllm._card import card
from tenon.vllm._support import require
from tenon.vllm._switches import ENABLE, Family, families

# On Hopper the 4-bit codes share their kernels, which lead in w4-grid (int4) and moe-w4-grid (MXFP4).
NO_SLOWER_ON_CUDA: dict[Family, tuple[str, ...]] = {
    "quant": ("int4", "mxfp4", "nvfp4"),
    "moe": ("int4", "mxfp4", "nvfp4"),
}


class Parts(NamedTuple):
    """A format, and the checkpoint's names for a matrix's tensors. The `unused` ones must only be loaded."""

    format: Format
    codes: str = "weight"
    scales: str = "weight_scale"
    zeros: str = ""
    global_scale: str = ""
    unused: tuple[str, ...] = ()


PLAIN_MXFP4 = Parts(MXFP4)
COMPRESSED_MXFP4 = Parts(MXFP4, "weight_packed")
COMPRESSED_NVFP4 = Parts(
    NVFP4, "weight_packed", global_scale="weight_global_scale", unused=("input_global_scale",)
)
MODELOPT_NVFP4 = Parts(NVFP4, global_scale="weight_scale_2", unused=("input_scale",))


def compressed_integers(bits: int, group: int | None, symmetric: bool) -> Parts:
    format = integers(bits, group, not symmetric)
    return Parts(format, "weight_packed", zeros="weight_zero_point" * format.zeros, unused=("weight_shape",))


def awq(bits: int, group: int) -> Parts:
    return Parts(integers(bits, group, True, "awq"), "qweight", "scales", "qzeros")


def gptq(bits: int, group: int) -> Parts:
    """vLLM takes only symmetric GPTQ, in which the two versions are the same."""
    return Parts(integers(bits, group, False, "gptq"), "qweight", "scales", "qzeros")


def require_format(family: Family, format: Format) -> None:
    require(not format.is_lacking, f"Tenon has no kernel for {format}")
    if card().backend == "cuda" and format.codes not in NO_SLOWER_ON_CUDA[family]:
        require(
            family in families(ENABLE),
            f"Tenon is not known to be as fast in {format.codes}; {ENABLE} takes it",
        )


class Slots:
    """The parameters of a layer that hold a matrix: first as it is loaded, and then packed.

    The packed tensors replace the loaded ones by name, so none is kept twice, and a reload refills them.
    """

    def __init__(self, parts: Parts, widths: Sequence[int], k: int, prefix: str = "") -> None:
        self.parts, self.widths, self.k, self.prefix = parts, widths, k, prefix
        self._packed_names: list[str | None] = []
        self._form: tuple[Any, ...] = ()

    def stored(self, layer: nn.Module) -> Stored:
        def loaded(name: str) -> Any:
            return getattr(layer, self.prefix + name).data

        parts, format = self.parts, self.parts.format
        codes, scales, row_scales = loaded(parts.codes), loaded(parts.scales), None
        by_matrix = *codes.shape[:-2], len(self.widths)
        if format.weights == "tensor":
            scales = by_row(scales.view(by_matrix), self.widths)[..., None]
        if parts.global_scale:
            whole = loaded(parts.global_scale).view(by_matrix)
            row_scales = by_row(1 / whole if parts == COMPRESSED_NVFP4 else whole, self.widths)
        zeros = loaded(parts.zeros) if format.zeros else None
        return Stored(format, sum(self.widths), self.k, codes, scales, zeros, row_scales)

    def hold(self, layer: nn.Module, weight: tenon.PackedWeight) -> None:
        weight = in_flavour(weight, current_platform.fp8_dtype())
        names = self.parts.codes, self.parts.scales, self.parts.zeros, "row_scales"
        self._packed_names, self._form = [], weight[len(names) :]
        for name, tensor in zip(names, weight, strict=False):
            self._packed_names.append(None if tensor is None else self.prefix + name)
            if isinstance(tensor, Tensor):
                replace_parameter(layer, self.prefix + name, tensor)

    def packed(self, layer: nn.Module) -> tenon.PackedWeight:
        tensors: list[Any] = [None if name is None else getattr(layer, name) for name in self._packed_names]
        return tenon.PackedWeight(*tensors, *self._form)
