import subprocess
import sys

import nbformat
import pytest
from samples import ROOT

EXECUTE = """
import sys, nbclient, nbformat
book = nbformat.read(sys.argv[1], 4)
nbclient.execute(book, cwd=sys.argv[3], timeout=600)
nbformat.write(book, sys.argv[2])
"""


each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


@each_notebook
def test_notebook_can_be_read_without_running(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run notebooks/refresh.py"
    stored = str([cell.outputs for cell in cells])
    assert "MiB" in stored and "<iframe" not in stored


@pytest.mark.slow
@each_notebook
def test_notebook_runs_and_shows_rich_results(path, tmp_path):
    book = nbformat.read(path, 4)
    if "gpu_dump" in path.name:
        book.cells.insert(0, nbformat.v4.new_code_cell("import sys; sys.modules.update(jax=None, tensorflow=None)"))
    nbformat.write(book, tmp_path / "in.ipynb")
    command = [sys.executable, "-c", EXECUTE, tmp_path / "in.ipynb", tmp_path / "out.ipynb", path.parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    shown = {cell.source: [output.get("data", {}) for output in cell.get("outputs", [])] for cell in cells}
    framed = [data for outputs in shown.values() for data in outputs if "<iframe" in data.get("text/html", "")]
    assert len(framed) >= 2 and all("MiB" in data["text/plain"] for data in framed)
    for source, outputs in shown.items():
        if source.startswith("%%hloscope"):
            assert "tf.cond(use" in outputs[-1]["text/plain"]
        if "setrlimit" in source:
            assert "Out of memory" in str(next(cell.outputs for cell in cells if cell.source == source))
        if source.endswith(".plot()"):
            assert "image/png" in outputs[-1]
