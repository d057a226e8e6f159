"""The Python examples of the README and of the operators' pages run, and their asserts hold."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]
FAMILIES = ("mhc", "quant", "bits", "sparse", "multi_tensor", "optim", "distributed")
PAGES = ["README.md", *(f"docs/{x}.md" for x in FAMILIES)]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), {})
