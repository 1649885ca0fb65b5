"""Plain greedy decoding, whatever a checkpoint asks for."""

from typing import Any

_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"


def make_greedy(model: Any) -> None:
    """Keep only the special tokens of generation_config.json, which may also set beams, penalties or bans."""
    own = model.generation_config
    model.generation_config = type(own)(use_cache=True, **{name: getattr(own, name) for name in _TOKENS})
