"""A program written for one release works in the next, so the public surface changes only on purpose."""

from pathlib import Path

from tests.support.surface import surface

RECORDED = set(Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8").splitlines())
RECORD = "python -m tests.support.surface > tests/public_surface.txt"


def test_nothing_public_is_changed_or_gone():
    assert sorted(RECORDED - set(surface())) == [], f"only if every old call still works: {RECORD}"


def test_nothing_becomes_public_by_accident():
    assert sorted(set(surface()) - RECORDED) == [], f"if it is meant to stay: {RECORD}"
