"""The manual's Python examples each run alone and print what their comments say, and its links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import config

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

# A page, text that only one of its examples holds, and why that example does not run here.
LEFT_OUT = {
    ("docs/transformers.md", "from_pretrained("): "it downloads a model",
    ("docs/transformers.md", 'load("HuggingFaceTB/'): "it downloads a model",
}


def examples(page):
    """Map the first line's number to the code, for each Python block."""
    text = PAGES[page]
    blocks = (block for block in FENCED.finditer(text) if block[1] == "python")
    return {text.count("\n", 0, block.start(2)) + 1: block[2] for block in blocks}


def promised(code):
    """What an example prints stands in comments, straight after each `print`."""
    runs = re.findall(r"print\(.*\n((?:# .*\n)+)", code)
    return [line.removeprefix("# ") for run in runs for line in run.splitlines()]


@pytest.mark.parametrize(("page", "line"), [(page, line) for page in PAGES for line in examples(page)])
def test_the_example_runs(page, line, capsys):
    code = examples(page)[line]
    for (other_page, text), reason in LEFT_OUT.items():
        if other_page == page and text in code:
            pytest.skip(reason)
    if "aiter.install()" in code or "init_process_group(" in code:  # These change the whole process.
        child = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=False
        )
        assert child.returncode == 0, child.stderr
        printed = child.stdout
    else:
        torch.manual_seed(0)
        with config.patch(fx_graph_cache=False):  # It would hide a graph from the fusion pass.
            exec(compile("\n" * (line - 1) + code, ROOT / page, "exec"), {})
        printed = capsys.readouterr().out
    assert printed.splitlines() == promised(code)


@pytest.mark.parametrize(("page", "text"), LEFT_OUT)
def test_a_reason_leaves_out_exactly_one_example(page, text):
    assert sum(text in code for code in examples(page).values()) == 1


def anchors(text):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)}


def links(page):
    """Yield the file and the anchor of each relative link or image."""
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", PAGES[page]))
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        if anchor:
            assert anchor in anchors(file.read_text(encoding="utf-8")), file


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != (ROOT / page).resolve()}
    assert [page for page in PAGES if page != "README.md" and (ROOT / page).resolve() not in linked] == []
