"""The names that a checkpoint may have for a module, by which its quantisation settings know it."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from tenon._checkpoint.formats import EXPERT_MATRICES, Format, Quantization, expert_names


def experts_format(
    quantization: Quantization, names: Callable[[str], list[str]], path: str, count: int, gated: bool = True
) -> Format:
    """Return the format of a layer's experts, which settings may name together or one by one."""
    formats = set()
    for expert in (0, count - 1):
        for matrix in list(EXPERT_MATRICES)[0 if gated else 1 :]:
            own = [name for each in expert_names(path, expert, matrix) for name in names(each)]
            formats.add(quantization.format_of(own, "experts"))
    return formats.pop() if len(formats) == 1 else Format("experts of several formats in one layer")


class StoredNames:
    """`is_wrapped` says that the checkpoint holds the text model within a larger one."""

    def __init__(self, model: Any, is_wrapped: bool) -> None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [x.reverse_transform() for x in reversed(transforms) if type(x) is WeightRenaming]
        self._is_wrapped = is_wrapped

    def __call__(self, path: str) -> list[str]:
        stored = f"{path}.weight"
        for renaming in self._renamings:
            stored = renaming.rename_source_key(stored)[0]
        names = list(dict.fromkeys([path, stored.removesuffix(".weight")]))
        if not self._is_wrapped or "language_model" in path:
            return names
        inner = [name.replace("model.", "model.language_model.", 1) for name in names]
        return [*inner, *(f"language_model.{name}" for name in names)]
