"""The Python examples in docs/operators.md run, and print what their comments say."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def test_the_examples(capsys):
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL))
    promised = re.findall(r"^# (.*)", program, re.MULTILINE)
    exec(program, {})
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
