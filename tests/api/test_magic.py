"""Which module `%%hloscope`, `capture` and `run` explain."""

import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import hloscope
from hloscope.api.runs import run_and_explain
from hloscope.runtime.script.job import Job

SAMPLER = """
import jax, jax.numpy as jnp

@jax.jit
def sampler(x):
    return jax.lax.scan(lambda x, _: (jnp.sin(x), jnp.cos(x)), x, None, length=1000)[1]

draws = sampler(jnp.ones(64))
"""


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    shell.extension_manager.load_extension("hloscope")
    yield lambda cell, line="": shell.run_cell_magic("hloscope", line, cell)
    shell.restore_sys_module_state()


def test_a_program_comes_before_an_operation_on_its_results(explain):
    analysis = explain(SAMPLER + "scaled = draws * 2")
    assert analysis.module == "jit_sampler"
    assert any("jit_multiply" in note and "500 KiB" in note for note in analysis.notes)


def test_the_magic_shrinks_a_cell_and_keeps_the_dump_of_what_ran(explain, tmp_path):
    cell = "import jax, jax.numpy as jnp\nnearest = jax.jit(lambda x: jnp.sort(x @ x.T)[:, -2])(jnp.ones((512, 8)))"
    assert explain(cell, f"--shrink --budget 512KiB '{tmp_path}/a b'").allocated_bytes <= 512 << 10
    assert hloscope.load(tmp_path / "a b").allocated_bytes <= 512 << 10


def test_a_far_larger_operation_is_explained(explain):
    assert explain(SAMPLER + "scaled = draws[:, :, None] * jnp.ones(20)").module == "jit_multiply"


def test_a_cell_that_fails_is_explained_by_its_largest_module(explain):
    assert explain(SAMPLER + "scaled = draws * 2\n1 / 0").module == "jit_multiply"


@pytest.mark.slow
def test_capture_and_run_choose_as_the_magic_does(tmp_path):
    code = SAMPLER + "scaled = draws * 2"
    with hloscope.capture(tmp_path / "captured") as captured:
        exec(code, {})
    assert captured.analysis.module == "jit_sampler"
    run = run_and_explain(Job([sys.executable, "-c", code], str(tmp_path / "run")), print)
    assert run.analysis.module == "jit_sampler"
