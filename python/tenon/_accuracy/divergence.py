"""How far one model's predictions are from another's, when both read the same text."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK = 500  # Not a multiple of a page, so chunks end inside pages.
DECODED = 16


class Divergence(NamedTuple):
    """Means over tokens: KL(stock || model) in nats, and how often both rank the same token first."""

    kl: float
    top1: float


def kl_divergence(exact: Tensor, logits: Tensor) -> Tensor:
    """Return KL(exact || logits) in nats for each token."""
    parts = []
    for p, q in zip(exact.flatten(0, -2).split(128), logits.flatten(0, -2).split(128), strict=True):
        log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        parts.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.cat(parts).view(exact.shape[:-1])


def divergence(stock: Tensor, logits: Tensor) -> Divergence:
    """Compare logits [tokens, vocabulary]."""
    agrees = stock.argmax(-1) == logits.argmax(-1)
    return Divergence(float(kl_divergence(stock, logits).mean()), float(agrees.double().mean()))


@torch.no_grad()
def predictions(model: Any, ids: Tensor, every: int = 1) -> Tensor:
    """Prefill ids [tokens] in chunks, and decode the last few. Return, on the CPU, every nth one's logits."""
    from tenon.transformers._forward import CACHE_FIELD

    prefilled = max(len(ids) - DECODED, 1)
    cache, logits = None, []
    for chunk in (*ids[:prefilled].split(CHUNK), *ids[prefilled:, None]):
        output = model(chunk[None].to(model.device), use_cache=True, **{CACHE_FIELD: cache})
        cache = output[CACHE_FIELD]
        logits.append(output.logits[0, ::every].to("cpu", copy=True))
    return torch.cat(logits)


def with_window(config: Any, window: int) -> Any:
    """Return a config for the same weights whose sliding window is at most `window`, if there can be one."""
    config = copy.deepcopy(config)
    if config.model_type == "llama" and not (config.attention_bias or config.mlp_bias):
        from transformers import MistralConfig

        settings: dict[str, Any] = config.to_dict() | {"sliding_window": window, "architectures": None}
        del settings["model_type"]
        return MistralConfig(**settings)
    if hasattr(config, "sliding_window"):
        config.sliding_window = min(config.sliding_window or window, window)
        config.use_sliding_window = True
        if hasattr(config, "layer_types") and "sliding_attention" not in config.layer_types:
            kinds = "sliding_attention", "full_attention"
            config.layer_types = [kinds[layer % 2] for layer in range(config.num_hidden_layers)]
    return config
