"""The pages' Python blocks run and their asserts hold. tests/install runs the other blocks."""

import json
import re

import pytest

from pages import PAGES, ROOT, blocks


def example(page):
    downloads = any("from_pretrained" in block for block in blocks(page, "python"))
    return pytest.param(page, marks=[pytest.mark.hub] if downloads else [])


@pytest.mark.parametrize("page", [example(page) for page in PAGES if blocks(page, "python")])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_benchmark_tables_are_those_of_the_stored_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import report

    written = report.PAGE.read_text().partition(report.MARK)[2]
    assert written == report.render(json.loads(report.RESULTS.read_text()))
