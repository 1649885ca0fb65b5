"""Finds the model that a name stands for: a built-in one, a folder, a lone config, or one on the Hub."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tenon.bench.serve.builtin import BUILT_IN, BuiltIn

_WEIGHTS = "*.safetensors", "pytorch_model*.bin", "consolidated*.pt"
_TOKENIZERS = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "tekken.json"
_SMALL_FILES = "*.json", "*.py", "*.txt", "*.model", "*.jinja", "*.tiktoken"
_CONTEXTS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"


@dataclasses.dataclass(frozen=True)
class Model:
    """`folder` is None for a lone config, and `weight_bytes` is 0 where the weights are to be seeded."""

    name: str
    config: dict[str, Any]
    folder: Path | None = None
    weight_bytes: int = 0
    built_in: BuiltIn | None = None

    @property
    def seeded(self) -> bool:
        return not self.weight_bytes

    @property
    def has_tokenizer(self) -> bool:
        return self.folder is not None and any((self.folder / name).is_file() for name in _TOKENIZERS)


def find_model(name: str, options: dict[str, Any]) -> Model:
    """Return the model, downloading it if it is on the Hub. `options` are the engine's."""
    if built_in := BUILT_IN.get(name):
        return Model(name, built_in.config, built_in=built_in)
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise ValueError("it is a file, expected a folder or a config.json")
        return Model(name, _read(path))
    seeded = options.get("load_format") == "dummy"
    if not path.exists() and not name.startswith(("/", ".", "~")) and path.suffix != ".json":
        path = _download(name, options.get("revision"), with_weights=not seeded)
    if not (path / "config.json").is_file():
        raise ValueError("it is neither a config file nor a folder with a config.json")
    return Model(name, _read(path / "config.json"), path.resolve(), 0 if seeded else _weight_bytes(path))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's fields, which a multimodal config keeps in a section."""
    section = config.get("text_config")
    return config | section if isinstance(section, dict) else config


def context_of(config: dict[str, Any]) -> int | None:
    return min((config[key] for key in _CONTEXTS if type(config.get(key)) is int), default=None)


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"its config is not JSON: {error}") from error
    if not isinstance(config, dict) or not config.keys() & {"architectures", "model_type"}:
        raise ValueError("its config has neither `architectures` nor `model_type`")
    return config


def _weight_bytes(folder: Path) -> int:
    sizes = (sum(path.stat().st_size for path in folder.glob(pattern)) for pattern in _WEIGHTS)
    return next(filter(None, sizes), 0)


def _download(name: str, revision: str | None, with_weights: bool) -> Path:
    """Fetch the weights in the first format that the model has, before anything is timed."""
    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS:
        wanted = [*_SMALL_FILES, weights] if with_weights else list(_SMALL_FILES)
        try:
            folder = snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
        except Exception as error:  # The types depend on the version of its HTTP client.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"it is not a path or one of {', '.join(BUILT_IN)}, and the Hub did not give it: {reason}"
            ) from error
        if not with_weights or _weight_bytes(Path(folder)):
            return Path(folder)
    raise ValueError("the Hub gave no weights for it; to seed them, add `--engine load_format=dummy`")
