"""Reads a file of problems in GSM8K's form."""

import json
import re
import unicodedata
from decimal import Decimal
from pathlib import Path

_SHOTS = 5  # Each problem needs this many others as worked examples.
_MARK = "####"
_FORM = 'one {"question": "...", "answer": "... #### NUMBER"} on each line'
# Commas may only group digits: 1,5 could be a decimal or a list.
_NUMBER = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+)(\.\d+)?|\.\d+)")


def parse_number(text: str) -> Decimal | None:
    """Return the value of a number as people write it, perhaps with a dollar sign or a full stop."""
    if any(x.isdigit() and not x.isdecimal() for x in text):  # Normalising would make 10² read as 102.
        return None
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("$", "")
    text = text.strip().rstrip(".,")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def final_number(answer: str) -> Decimal:
    """Return the number after the last ####."""
    text = answer.rpartition(_MARK)[2]
    if (number := parse_number(text)) is None:
        raise ValueError(
            f"the answer after {_MARK} is {text.strip()!r}, expected a number such as 18 or -2.5"
        )
    return number


def read_problems(path: Path) -> list[dict[str, str]]:
    """Read a file with a JSON object on each line, as GSM8K is published."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    problems = []
    for number, line in enumerate(lines, 1):
        try:
            problems += [_problem(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if len(problems) <= _SHOTS:
        raise ValueError(f"{path} has {len(problems)} problems, expected more than {_SHOTS}")
    return problems


def _problem(line: str) -> dict[str, str]:
    """An answer is also a worked example, so it must end just as the strict match wants a reply to."""
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, at column {error.colno}), expected {_FORM}") from None
    question, answer = _text(fields, "question"), _text(fields, "answer")
    solution, mark, typed = answer.rpartition(_MARK)
    if not mark:
        raise ValueError(f"the answer has no {_MARK}, expected {_FORM}")
    number = format(final_number(answer), ",f" if "," in typed else "f")
    if "." in number:
        number = number.rstrip("0").removesuffix(".")
    return {"question": question, "answer": f"{solution}{_MARK} {number}"}


def _text(fields: object, name: str) -> str:
    text = fields.get(name) if isinstance(fields, dict) else None
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'no text under "{name}", expected {_FORM}')
    return text.strip()
