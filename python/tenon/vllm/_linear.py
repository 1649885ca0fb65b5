"""16-bit linear layers and the language-model head. Their weights stay as the checkpoint has them."""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

import tenon
from tenon.vllm._support import as_rows, require, require_half


class _Product:
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Keep the weight, which vLLM's method would repack on a CPU."""

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return tenon.linear(as_rows(x), layer.weight, bias)


# vLLM asks `isinstance` whether a layer is quantised, so these keep its classes as bases.
class TenonLinearMethod(_Product, UnquantizedLinearMethod):
    pass


class TenonHeadMethod(_Product, UnquantizedEmbeddingMethod):
    pass


_METHODS = {UnquantizedLinearMethod: TenonLinearMethod, UnquantizedEmbeddingMethod: TenonHeadMethod}


def is_product(layer: nn.Module) -> bool:
    return isinstance(layer, LinearBase | ParallelLMHead)


def matches(layer: nn.Module) -> bool:
    return is_product(layer) and isinstance(layer.quant_method, tuple(_METHODS))


def embeddings_used_as_heads(model: nn.Module) -> dict[str, nn.Module]:
    """Some models with tied weights, such as Gemma, have no head and multiply by their embedding layer."""
    kinds = {type(layer) for layer in model.modules()}
    if ParallelLMHead in kinds or LogitsProcessor not in kinds:
        return {}
    return {name: layer for name, layer in model.named_modules() if type(layer) is VocabParallelEmbedding}


def take(layer: LinearBase, config: VllmConfig) -> str:
    method = type(layer.quant_method)
    require(method in _METHODS, f"it has its own {method.__name__}")
    require(layer.weight.dim() == 2, "its weight is not a matrix")
    require_half(layer.weight.dtype, "its weight")
    require(
        isinstance(layer, LinearBase) or config.model_config.head_dtype == config.model_config.dtype,
        "head_dtype is not the model's type",
    )
    layer.quant_method = _METHODS[method]()
    return "linear"
