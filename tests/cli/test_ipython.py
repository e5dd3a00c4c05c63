"""The magics, in a real Jupyter kernel, and the notebooks."""

import os

import nbclient
import nbformat
import pytest

from tests.support import ACTIVATE, ROOT

pytestmark = pytest.mark.filterwarnings("ignore")


def execute(notebook, **options):
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return nbclient.NotebookClient(notebook, timeout=240, **options).execute(env=env)


def outputs(*cells):
    setup = f"{ACTIVATE}\nimport cupy, bridges\n%load_ext bridges\nMIB = 1 << 20"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, (setup, *cells))))
    return [cell.outputs for cell in execute(notebook, allow_errors=True).cells[1:]]


def plain(cell):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain") or o.evalue for o in cell)


def test_one_command_frees_outputs_and_tracebacks_but_no_variable():
    cells = outputs(
        "import json, sys; json.hook = sys.displayhook\n"  # As coverage does, it keeps the hook.
        "class Box:\n    pass\nshown = Box()\nshown.array = cupy.empty(8 * MIB, 'u1')\nshown",
        "del shown\nmine = cupy.empty(MIB, 'u1')\n'an output with no GPU memory'",
        "def fail():\n    big = cupy.empty(16 * MIB, 'u1')\n    raise ValueError('no')\nfail()",
        "%gpumem",
        "%gpumem  Free",
        "print(bridges.snapshot().live_bytes // MIB, mine.size // MIB, list(Out))",
        "%gpumem fre",
    )
    report = plain(cells[3])
    assert "stored traceback -> fail(): big" in report and "Out[2].array" in report
    assert "mine" in report and "json.hook" not in report and "text/html" in cells[3][0].data
    assert "Freed 24.0 MiB; the card got back 24.0 MiB" in plain(cells[4])
    assert plain(cells[5]) == "1 1 [3]\n"
    assert "does not know 'fre'" in plain(cells[6])


def test_the_cell_magic_and_the_drain_after_each_cell():
    cells = outputs(
        "%%gpumem\na = cupy.empty(4 * MIB, 'u1')\nkept = cupy.empty(MIB, 'u1')\ndel a\n42",
        "print(bridges.snapshot().held_bytes, kept.size)",
        "%%gpumem\n\nmore = cupy.empty(2 * MIB, 'u1')\n1 / 0",
        "%reload_ext bridges\nwith bridges.track() as t:\n    last = cupy.empty(8)\n"
        "print(t.survivors[0].line)",
    )
    report, value = cells[0]
    peak, survivors = report.data["text/plain"].split("Still live: 1.0 MiB")
    assert "Peak: 5.0 MiB" in peak and "Cell In[2], line 2" in peak
    assert "Cell In[2], line 3" in survivors and "line 2" not in survivors
    assert "data:image/png" in report.data["text/html"] and value.data["text/plain"] == "42"
    assert plain(cells[1]) == "0 1048576\n"
    assert "Cell In[4], line 3" in plain(cells[2]) and cells[2][-1].ename == "ZeroDivisionError"
    assert plain(cells[3]) == "Cell In[5], line 3\n"


def test_free_after_the_user_has_taken_the_underscore():
    box = "class Box:\n    def __init__(self, n):\n        self.a = cupy.empty(n * MIB, 'u1')\n"
    cells = outputs(
        f"{box}Box(5)",
        "_ = Box(2)",
        "_",
        "1",
        "2",
        "3",
        "%%gpumem\nBox(1);",
        "%gpumem free",
        "_.a.size",
    )
    assert "Freed 5.0 MiB" in plain(cells[7]) and plain(cells[8]) == "2097152"
    assert len(cells[6]) == 1


NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.cudf] * ("cudf" in path.stem))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.gpu
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs(path, tmp_path):
    saved = nbformat.read(path, 4)
    fresh = execute(nbformat.read(path, 4), resources={"metadata": {"path": tmp_path}})

    def errors(notebook):
        return [
            [o.ename for o in cell.get("outputs", []) if "ename" in o] for cell in notebook.cells
        ]

    assert errors(fresh) == errors(saved)
