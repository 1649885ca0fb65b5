"""Finds a model's config.json, and reads its fields with their types checked."""

import json
import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

_LARGEST = 2**31 - 1


class Fields:
    """A JSON object. A field that is null counts as absent, and one without a default must be present."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self._values, self._path = values, path

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def is_null(self, key: str) -> bool:
        """Say whether the field is there as null, which turns off some features that are on by default."""
        return key in self._values and key not in self

    def first_of(self, *keys: str) -> str:
        """Return the first of a field's spellings that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def refuse(self, key: str, expected: str) -> NoReturn:
        came = json.dumps(self._values[key]) if key in self._values else "missing"
        came = came if len(came) <= 60 else f"{came[:57]}..."
        raise ValueError(f"{self._path}{key} is {came}, expected {expected}")

    def _get(self, key: str, default: Any) -> Any:
        return self._values[key] if key in self else default

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= _LARGEST or value != int(value):
            self.refuse(key, f"a whole number from {least} to {_LARGEST}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            self.refuse(key, "a number, 0 or more")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        value = self._get(key, default)
        if value not in list(options):
            self.refuse(key, " or ".join(map(json.dumps, options)))
        return value

    def list_of(self, key: str, kind: type) -> list[Any]:
        values = self._get(key, [])
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            self.refuse(key, f"a list of {'names' if kind is str else 'whole numbers'}")
        return values

    def section(self, key: str) -> "Fields":
        values = self._get(key, None)
        if not isinstance(values, dict):
            self.refuse(key, "an object")
        return Fields(values, f"{self._path}{key}.")

    def sections(self) -> list["Fields"]:
        return [self.section(key) for key in self._values]


def read_config(name: str) -> Fields:
    """Read the config of a folder, of a name on the Hugging Face Hub, or the file itself."""
    try:
        values = json.loads(_locate(name).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"its config is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError("its config is not a JSON object")
    return Fields(values)


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise ValueError("it is a file, expected a folder or its config.json")
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    if path.exists() or name.startswith(("/", ".", "~")):
        raise ValueError("it is not a folder with a config.json")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ValueError(
            "it is not a folder, and a name on the Hub needs: pip install 'tenon-kernels[transformers]'"
        ) from error
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would announce each retry.
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The types depend on the version of its HTTP client.
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ValueError(f"it is not a folder, and the Hub gave no config.json: {reason}") from error
