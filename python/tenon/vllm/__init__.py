"""The vLLM plugin, which `VLLM_USE_TENON=1` turns on. See docs/vllm.md."""

from tenon.vllm import _switches

__all__ = ["register"]


def register() -> None:
    """Put vLLM on Tenon's operators if `VLLM_USE_TENON=1`. vLLM calls this in each of its processes."""
    if _switches.plugin_is_on():
        from tenon.vllm._hooks import install

        install()
