"""A plan is saved, and applied without a search: in a new process, after lines have moved, and for other shapes."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from samples import ROOT
from shrinkable import assert_close, kernel_loss, needs_shrink, normal

import hloscope
from hloscope import HloscopeError

pytestmark = needs_shrink
STORED = ROOT / "tests" / "stored" / "plan-1-jax.json"
"""It holds one edit of every kind for PROGRAM. Never regenerate it."""
PROGRAM = """\
import jax
import jax.numpy as jnp
from jax import lax


def block(x, w):
    return x + jnp.sin(x @ w) @ w.T


def loss(ws, x):
    x = lax.scan(lambda x, w: (block(x, w), None), x, ws)[0]
    x = lax.cond(ws[0, 0, 0] > 0, block, lambda x, w: x, x, ws[0])
    for w in ws:
        x = block(x, w)
    return jnp.tanh(x @ ws[0]).mean()


step = jax.jit(jax.grad(loss))
args = jnp.linspace(0.01, 0.1, 4 * 8 * 64).reshape(4, 8, 64), jnp.linspace(-1, 1, 512 * 8).reshape(512, 8)
"""


def program(tmp_path, text=PROGRAM):
    path = tmp_path / f"train_{len(list(tmp_path.iterdir()))}.py"
    path.write_text(text)
    names = runpy.run_path(str(path))
    return names["step"], *names["args"]


@pytest.mark.slow
def test_the_stored_plan_applies_without_a_search_after_lines_have_moved(tmp_path, monkeypatch):
    monkeypatch.setattr("hloscope.fixes.jax.problem.Proposals", None)
    step, ws, x = program(tmp_path, "# A new comment.\n\n" + PROGRAM.replace("def loss", "OTHER = 1\n\n\ndef loss"))
    shrunk = hloscope.shrink(step, ws, x, plan=STORED)
    kinds = {"recompute_branches", "recompute_scan", "microbatch", "chunk", "recompute_blocks", "fence"}
    assert {edit.kind for edit in shrunk.edits} == kinds | {"compiler_option"}
    assert len(shrunk.frontier) == 2 and shrunk.after.allocated_bytes < shrunk.before.allocated_bytes / 2
    assert (
        sum(edit.saving_bytes for edit in shrunk.edits) == shrunk.before.allocated_bytes - shrunk.after.allocated_bytes
    )
    assert "with the plan that was given" in str(shrunk)
    for rows in (512, 7):
        assert_close(shrunk(ws, x[:rows]), step(ws, x[:rows]))
    shrunk.plan.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())


@pytest.mark.slow
def test_a_saved_plan_gives_the_same_program_in_a_new_process(tmp_path):
    shrunk = hloscope.shrink(*program(tmp_path), budget="300KiB")
    shrunk.plan.save(tmp_path / "plan.json")
    script = PROGRAM + "import hloscope\nprint(hloscope.shrink(step, *args, plan='plan.json').after.allocated_bytes)"
    (tmp_path / "other.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "other.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert shrunk.edits and done.stdout.split() == [str(shrunk.after.allocated_bytes)], done.stderr
    assert hloscope.shrink(*program(tmp_path), plan=shrunk.plan).plan == shrunk.plan


def test_a_plan_for_another_program_is_refused(tmp_path):
    with pytest.raises(HloscopeError, match=r"for another program: 'loss' \('jax'\), and this is 'kernel_loss'"):
        hloscope.shrink(kernel_loss, normal(4, 4), normal(8, 4), plan=STORED)
    with pytest.raises(HloscopeError, match="finds no site"):
        hloscope.shrink(*program(tmp_path, PROGRAM.replace("jnp.sin(x @ w)", "jnp.cos(x @ w)")), plan=STORED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "damaged, since it is not JSON"),
        (lambda text: "[]", "is damaged, or is no plan: 'format'"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "a newer hloscope wrote"),
        (lambda text: text.replace('"site"', '"place"'), "'site' is missing"),
        (lambda text: text.replace('"recompute_branches"', '"eval"'), "kind 'eval' is not known"),
        (lambda text: text.replace('"ordinal"', '"number"'), "has a site without the fields"),
        (lambda text: text.replace('"chunks": ', '"chunks": -'), "too small"),
        (lambda text: text.replace('"levels": 1', '"levels": "1"'), "needs a parameter 'levels' of type int"),
        (lambda text: text.replace('"trial": "', '"trial": "xla_dump_to '), "names a trial"),
    ],
)
def test_a_damaged_or_newer_plan_is_refused(tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(STORED.read_text()))
    with pytest.raises(HloscopeError, match=message):
        hloscope.shrink(*program(tmp_path), plan=tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_opens_however_an_editor_saved_it(tmp_path, encoding):
    from hloscope.fixes.plan import read_plans

    (tmp_path / "plan.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert read_plans(tmp_path / "plan.json") == read_plans(STORED)


@pytest.mark.parametrize(("plan", "message"), [("missing.json", "cannot be read"), (3, "must be a `shrunk.plan`")])
def test_what_is_no_plan_is_refused_before_anything_is_compiled(plan, message):
    with pytest.raises(HloscopeError, match=message):
        hloscope.shrink(None, plan=plan)
