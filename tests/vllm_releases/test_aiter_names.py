"""Each name and keyword of `aiter` in the engines' source is served, or listed in aiter_absent.toml.

`python -m tests.vllm_releases.test_aiter_names` prints them all.
"""

import functools
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tenon.cli.aiter import ENGINE_SETTINGS
from tests.vllm_releases.aiter_uses import lacks, served, uses
from tests.vllm_releases.sources import NAMED, PYTHON, SGLANG, SOURCES, is_complete

ENGINES = {"vLLM 0.35": "0.35.0", "vLLM 0.36": "0.36.0", "SGLang 1.0.1": SGLANG}
ABSENT = tomllib.loads(Path(__file__).with_name("aiter_absent.toml").read_text(encoding="utf-8"))
NEEDED_BY = {pattern: need for need, patterns in ABSENT.items() for pattern in patterns}

pytestmark = pytest.mark.skipif(
    not NAMED and not all(is_complete(SOURCES / folder) for folder in ENGINES.values()),
    reason="The engines' sources are not here: `make test-vllm-releases` fetches them",
)


@functools.cache
def used(engine):
    assert is_complete(SOURCES / ENGINES[engine]), f"{SOURCES} lacks {engine}"
    return uses(SOURCES / ENGINES[engine])


def absent(engine):
    return {each for name, places in used(engine).items() for each in lacks(name, places)}


def patterns(name):
    return [pattern for pattern in NEEDED_BY if fnmatchcase(name.removeprefix("aiter."), pattern)]


def count(engine):
    return sum(served(name) is not None for name in used(engine)), len(used(engine))


@pytest.mark.parametrize("engine", ENGINES)
def test_what_is_absent_is_listed(engine):
    assert not sorted(name for name in absent(engine) if not patterns(name))


def test_the_list_has_nothing_stale_or_served():
    matched = {pattern for engine in ENGINES for name in absent(engine) for pattern in patterns(name)}
    assert not NEEDED_BY.keys() - matched
    assert not [
        name for engine in ENGINES for name in used(engine) if served(name) is not None and patterns(name)
    ]


def test_the_documents_state_the_counts():
    manual, readme = (
        (PYTHON.parent / name).read_text(encoding="utf-8") for name in ("docs/aiter.md", "README.md")
    )
    for engine in ENGINES:
        assert "| {} | {} | {} |".format(engine, *count(engine)) in manual
    assert "{} of the {} ".format(*count("vLLM 0.36")) in readme


def test_the_engines_read_the_commands_settings():
    vllm = [SOURCES / version / "vllm/envs.py" for version in ("0.35.0", "0.36.0")]
    sglang = b"".join(path.read_bytes() for path in (SOURCES / SGLANG / "sglang/srt").rglob("*.py"))
    for name in map(str.encode, ENGINE_SETTINGS):
        assert (
            name in sglang if name.startswith(b"SGLANG") else all(name in path.read_bytes() for path in vllm)
        )


def test_the_scan_follows_aliases_and_finds_misfits(tmp_path):
    (tmp_path / "engine.py").write_text(
        "import aiter as a\n"
        "def f(x):\n"
        "    from aiter.ops.topk import topk_gating as gate, novel\n"
        "    gate(x, x, x, colour=1), a.rms_norm(x), a.layer_norm, hasattr(a, 'probed')\n"
    )
    assert {each for name, places in uses(tmp_path).items() for each in lacks(name, places)} == {
        "aiter.ops.topk.novel",
        "aiter.ops.topk.topk_gating(colour=)",
        "aiter.rms_norm(1)",
        "aiter.probed",
    }


if __name__ == "__main__":
    for engine in ENGINES:
        print("# {}: {} of {} served".format(engine, *count(engine)))
        for name, places in sorted(used(engine).items()):
            keywords = {each.arg for _, call in places if call for each in call.keywords if each.arg}
            if served(name) is not None:
                print(name, "served", *(f"{keyword}=" for keyword in sorted(keywords)))
            for each in sorted(set(lacks(name, places))):
                print(each, "absent:", next((NEEDED_BY[pattern] for pattern in patterns(each)), "UNLISTED"))
