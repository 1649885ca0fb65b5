"""Keeps chunked prefill and prefix caching for MLA, which vLLM turns off on a CPU for its own kernel."""

from collections.abc import Callable

from vllm.config import VllmConfig

from tenon.vllm._releases import Declined, declining_drift
from tenon.vllm._support import FP8_CACHE_TYPES, require_family


def update_config(platform_update: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Let the platform adjust the configuration, and take back what Tenon's MLA does not need."""
    if not _prefills_cached_latents(config):
        return platform_update(config)
    scheduler, cache = config.scheduler_config, config.cache_config
    wanted = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    platform_update(config)
    scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = wanted


def _prefills_cached_latents(config: VllmConfig) -> bool:
    try:
        with declining_drift():
            if config.device_config.device_type != "cpu" or not (
                config.model_config and config.model_config.use_mla
            ):
                return False
            require_family(
                "sparse" if hasattr(config.model_config.hf_text_config, "index_topk") else "mla", config
            )
            # On a CPU, vLLM cannot gather a prefill's context from an fp8 cache.
            is_fp8 = config.cache_config.cache_dtype in FP8_CACHE_TYPES
            return config.attention_config.backend is None and not is_fp8
    except Declined:
        return False
