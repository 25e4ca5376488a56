"""Runs the manual's Python examples: the blocks marked `python`, in order, page by page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    exec(compile("".join(EXAMPLES[page]), page, "exec"), {})
