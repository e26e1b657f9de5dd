"""The manual's examples run, and its links lead somewhere."""

import doctest
import os
import re
import subprocess
import sys

import pytest
from samples import ROOT, SAMPLES

import hloscope

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    (tmp_path / "sample_dumps").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.name
)
def test_commands_and_python_examples_run(in_a_clone, page):
    text = page.read_text()
    for command in re.findall(r"^\$ (.*)", text, re.M):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == command.endswith("# exits 1") and "Traceback" not in done.stderr, (
            command + done.stderr
        )
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), page.name, "exec"), {})


@pytest.mark.parametrize("name", [name for name in hloscope.__all__ if name.islower()])
def test_docstring_example_runs(in_a_clone, name):
    public = {other: getattr(hloscope, other) for other in hloscope.__all__}
    example = doctest.DocTestParser().get_doctest(public[name].__doc__, public, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_readme_shows_the_real_diagnosis(cli):
    shown = re.search(r"gpu_cond_residuals` prints:\s+```text\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    assert shown.strip() == cli("explain", SAMPLES / "gpu_cond_residuals").out.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_no_figure_is_missing(page):
    assert not re.search(r"@[A-Z]+@", page.read_text())
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([\w./#-]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            ]
