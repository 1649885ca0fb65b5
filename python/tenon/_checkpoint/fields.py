"""Reads the fields of a JSON object, with their types checked."""

import json
import math
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

_LARGEST = 2**31 - 1


class Fields:
    """A field that is null counts as absent, and one without a default must be present."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.values if key in self)

    def __or__(self, changes: "Fields") -> "Fields":
        return Fields(self.values | {key: changes.values[key] for key in changes}, self._path)

    def first_of(self, *keys: str) -> str:
        """Return the first of a field's spellings that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def refuse(self, key: str, expected: str) -> NoReturn:
        came = json.dumps(self.values[key], ensure_ascii=False) if key in self.values else "missing"
        came = came if len(came) <= 60 else f"{came[:57]}..."
        raise ValueError(f"{self._path}{key} is {came}, expected {expected}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= _LARGEST or value != int(value):
            self.refuse(key, f"a whole number from {least} to {_LARGEST}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def name(self, key: str, default: str | None = None) -> str:
        """Return the name in lower case, as tools write it in either."""
        value = self.get(key, default)
        if not isinstance(value, str) or not value.strip():
            self.refuse(key, "a name")
        return value.strip().lower()

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        if (value := self.name(key, default)) not in options:
            self.refuse(key, " or ".join(map(json.dumps, options)))
        return value

    def names(self, key: str) -> list[str]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            self.refuse(key, "a list of names")
        return values

    def flattened(self, key: str) -> list[str]:
        """Return `names`, which may come in lists of their own."""
        values = self.get(key, [])
        if isinstance(values, list):
            values = [name for each in values for name in (each if isinstance(each, list) else [each])]
        return Fields({key: values}, self._path).names(key)

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        values = self.get(key, default)
        if not isinstance(values, dict):
            self.refuse(key, "an object")
        return Fields(values, f"{self._path}{key}.")
