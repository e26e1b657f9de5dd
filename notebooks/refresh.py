"""Runs the named notebooks and stores their outputs, so that they can be read without running.

python notebooks/refresh.py notebooks/*.ipynb
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def refresh(path: Path) -> None:
    book = nbformat.read(path, 4)
    nbclient.execute(book, cwd=str(path.parent), timeout=900, record_timing=False)
    for cell in book.cells:
        if cell.cell_type == "code":
            # Standard error holds the frameworks' logs, which describe the machine.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for data in (output.get("data", {}) for output in cell.outputs):
                if "<iframe" in data.get("text/html", ""):  # code hosts show no frames, but do show the text
                    del data["text/html"]
    book.metadata.pop("language_info", None)
    text = nbformat.writes(book).replace(f"{tempfile.gettempdir()}/hloscope-", "$TMPDIR/hloscope-")
    path.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name))
