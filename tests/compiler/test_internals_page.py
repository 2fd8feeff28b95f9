"""Each Python block of docs/internals.md prints what the text block after it shows."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "internals.md"
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def without_times(text):
    return re.sub(r"\([\d.]+ ms\)", "(time)", text)


def test_the_output_shown_is_the_real_one(capsys):
    examples, namespace = EXAMPLE.findall(PAGE.read_text(encoding="utf-8")), {}
    assert examples
    for code, shown in examples:
        exec(code, namespace)
        assert without_times(capsys.readouterr().out) == without_times(shown)
