"""A program written for one release works in the next, so the public surface changes only on purpose."""

import re
from pathlib import Path

from tests.support.surface import surface

RECORDED = set(Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8").splitlines())
RECORD = "python -m tests.support.surface > tests/public_surface.txt"


def test_nothing_public_is_changed_or_gone():
    assert sorted(RECORDED - set(surface())) == [], f"only if every old call still works: {RECORD}"


def name_in(line):
    """The last part of a Python name or an operator's, or the option of a command."""
    return re.split(r"[ .:]", re.split(r"\(| \w*=", line)[0])[-1]


def test_nothing_becomes_public_by_accident():
    """A new name needs no record until a release, if the manual gives it."""
    pages = Path(__file__).parents[1].glob("docs/**/*.md")
    code = re.findall(r"`([^`\n]+)`", "".join(page.read_text(encoding="utf-8") for page in pages))
    documented = set(re.findall(r"[\w-]+", " ".join(code)))
    unknown = [line for line in surface() if line not in RECORDED and name_in(line) not in documented]
    assert unknown == [], f"if it is meant to stay, describe it in docs/, or: {RECORD}"
