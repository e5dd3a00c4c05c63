"""The examples in the docs run. Those of one page are one program."""

import re

import pytest

from tests.support import ROOT, script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def marked(page):
    code = examples(page)
    needs_cudf = re.search(r"import cudf|dask_cuda", code)
    runs_kernels = re.search(r"cuda\.jit|cupy\.(ones|zeros|arange)|torch", code)
    marks = [pytest.mark.gpu] * bool(needs_cudf or runs_kernels) + [pytest.mark.cudf] * bool(
        needs_cudf
    )
    return pytest.param(code, id=page.stem, marks=marks)


@pytest.mark.parametrize("code", [marked(page) for page in PAGES if examples(page)])
def test_examples_run(code):
    if "Cluster(" in code:  # it logs to stderr
        code = f"import os; os.dup2(1, 2)\n{code}"
    script(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
