"""Finds and opens the files of a checkpoint, in a folder or on the Hugging Face Hub."""

import functools
import json
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tenon._checkpoint.fields import Fields

CONFIG = "config.json"
# In transformers' order of preference
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Files:
    """`name` is a folder, a config within one, or a name on the Hub."""

    def __init__(self, name: str) -> None:
        self._name, path = name, Path(name).expanduser()
        self._config = path.name if path.is_file() else CONFIG
        self._folder: Path | None = None
        if path.is_file():
            if path.suffix.lower() != ".json":
                raise ValueError("it is a file, expected a folder or its config.json")
            self._folder = path.parent
        elif (path / CONFIG).is_file():
            self._folder = path
        elif path.exists() or name.startswith(("/", ".", "~")):
            raise ValueError("it is not a folder with a config.json")

    def find(self, file: str, *, needed: bool = False) -> Path | None:
        if self._folder is not None:
            path = self._folder / file
            return path if path.exists() or path.is_symlink() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self._name, file))
        except Exception as error:  # The types depend on the version of its HTTP client.
            if isinstance(error, EntryNotFoundError) and not needed:
                return None
            reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise ValueError(f"it is not a folder, and the Hub gave no {file}: {reason}") from error

    @functools.cached_property
    def config(self) -> Fields:
        return Fields(_read_json(self._require(self._config), self._config))

    def json(self, file: str) -> Fields | None:
        path = self.find(file)
        return None if path is None else Fields(_read_json(path, file), f"{file}'s ")

    def tensors(self, named: str | None = None) -> dict[str, Tensor]:
        """Return all the tensors, mapped from their files. A config may have `named` the file or index."""
        file = named or next((file for file in _WEIGHTS if self.find(file)), None)
        if file is None:
            raise ValueError(f"it has no weights, expected {' or '.join(_WEIGHTS)}")
        if not file.endswith(".json"):
            return _read_tensors(self._require(file), file)
        places = Fields(_read_json(self._require(file), file), f"{file}'s ").section("weight_map")
        for key, shard in places.values.items():
            if not isinstance(shard, str):
                places.refuse(key, "the name of a file")
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(places.values.values())):
            part = _read_tensors(self._require(shard), shard)
            # Of two copies, the index says which counts.
            tensors |= {key: x for key, x in part.items() if key not in tensors or places.get(key) == shard}
        return tensors

    def _require(self, file: str) -> Path:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise ValueError(f"it names the file {file}, expected one within the checkpoint")
        if (path := self.find(file, needed=True)) is None:
            raise ValueError(f"{file} is missing")
        return path


def text_fields(config: Fields) -> Fields:
    """Return the part of a config that describes the text model, which may be all of it."""
    key = config.first_of("text_config", "llm_config", "language_config")
    return config.section(key) if key in config else config


def _read_json(path: Path, file: str) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{file} is not a JSON object")
    return values


def _read_tensors(path: Path, file: str) -> dict[str, Tensor]:
    try:
        if file.endswith(".safetensors"):
            return load_file(path)
        with path.open("rb") as stream:
            is_zip = stream.read(2) == b"PK"  # PyTorch's older format cannot be mapped.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{file} cannot be read: it is damaged, or holds more than tensors") from error
    except (EOFError, OSError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"{file} cannot be read, and may be cut short: {error}") from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise ValueError(f"{file} holds more than tensors by name")
    return tensors
