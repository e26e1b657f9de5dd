"""A TensorFlow plan is data: it finds its lines again in another process, or it says why it cannot be applied."""

import json
import runpy
import subprocess
import sys

import pytest
import tensorflow as tf
from samples import ROOT
from training import run_examples

import hloscope
from hloscope.fixes.plan import PlanError, PlannedEdit, read_plans
from hloscope.fixes.task import Task
from hloscope.fixes.tensorflow.problem import TensorFlowProblem

STORED = ROOT / "tests/stored/plan-1-tensorflow.json"
# The stored plan edits the loop, and the second of the two conditionals whose lines read the same.
PROGRAM = """\
import tensorflow as tf

w, calls = tf.Variable(tf.fill([8, 8], 0.1)), tf.Variable(0.0)
X = tf.ones([512, 8])


def branch(x):
    return tf.sin(tf.sin(x @ w) @ w)


def trip(i, x):
    return i + 1, tf.sin(x @ w)


@tf.function(jit_compile=True)
def step(x):
    with tf.GradientTape() as tape:
        x = tf.cond(x[0, 0] > 0, lambda: branch(x), lambda: x)
        _, x = tf.while_loop(lambda i, _: i < 9, trip, (0, x), maximum_iterations=16)
        x = tf.cond(x[0, 0] > 0, lambda: branch(x), lambda: x)
    return tape.gradient(x, w)
"""
LOOP_LINE, LAST_CONDITIONAL_LINE = 19, 20


def written(folder, text):
    (folder / "program.py").write_text(text)
    return str(folder / "program.py")


def problem_of(folder, text=PROGRAM):
    program = runpy.run_path(written(folder, text))
    return TensorFlowProblem(Task(program["step"], (program["X"],), {}, None, str(folder)))


@pytest.fixture(scope="module")
def edits():
    return read_plans(STORED)[0].edits


def test_the_stored_plan_finds_its_lines_after_they_have_moved(tmp_path, edits):
    moved = "\n\n" + PROGRAM.replace("    with tf", "    x = tf.cond(x[0, 1] > 0, lambda: x, lambda: -x)\n    with tf")
    found = [(change.kind, change.sources[0].line - 3) for change in problem_of(tmp_path, moved).describe(edits)]
    loops = [(kind, LOOP_LINE) for kind in ("read_once", "recompute_loop", "recompute_loop_groups")]
    assert found == [*loops, ("recompute_cond", LAST_CONDITIONAL_LINE)]


@pytest.mark.slow
def test_the_stored_plan_is_applied_without_a_search_and_a_new_process_gets_the_same_program(tmp_path, monkeypatch):
    monkeypatch.delattr(TensorFlowProblem, "proposals")
    program = runpy.run_path(written(tmp_path, PROGRAM))
    shrunk = hloscope.shrink(program["step"], program["X"], plan=STORED)
    assert len(shrunk.frontier) == 2 and shrunk.after.allocated_bytes < shrunk.before.allocated_bytes / 2
    tf.debugging.assert_near(shrunk(program["X"]), program["step"](program["X"]), rtol=1e-4)
    shrunk.plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == json.loads(STORED.read_text())
    (tmp_path / "later").mkdir()
    text = f"import hloscope\n\n{PROGRAM}\nprint(hloscope.shrink(step, X, plan='plan.json').after.allocated_bytes)"
    done = subprocess.run([sys.executable, written(tmp_path / "later", text)], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"%d" % shrunk.after.allocated_bytes], done.stderr


@pytest.mark.parametrize(
    ("kind", "old", "new", "words"),
    [
        ("recompute_loop", "i < 9", "i < 8", "finds no site"),
        ("recompute_loop", "1, tf.sin(x @ w)", "1, tf.nn.dropout(x @ w, 0.5)", "draws random numbers"),
        ("recompute_loop_groups", "1, tf.sin(x @ w)", "1, x @ w * calls.assign_add(1.0)", "writes a variable"),
        ("recompute_cond", "w) @ w)", "w) * calls.assign_add(1.0))", "writes a variable"),
        ("read_once", "1, tf.sin(x @ w)", "1, tf.sin(x)", "no variable that can be read before"),
        ("recompute_cond", "tape.gradient(x, w)", "x", "No gradient"),
    ],
)
def test_an_edit_that_no_longer_suits_the_program_is_refused(tmp_path, edits, kind, old, new, words):
    with pytest.raises(PlanError, match=words):
        problem_of(tmp_path, PROGRAM.replace(old, new)).compile([edit for edit in edits if edit.kind == kind])


def test_a_damaged_edit_is_refused(tmp_path, edits):
    problem, site = problem_of(tmp_path), edits[0].site
    for edit, words in [
        (PlannedEdit("chunk", site), "is unknown"),
        (PlannedEdit("read_once", {"line": site["line"]}), "damaged"),
        (PlannedEdit("read_once", site, {"trips": 2}), "takes no parameters"),
        (PlannedEdit("read_once", site | {"ordinal": [0]}), "finds no site"),
        (PlannedEdit("read_once", site | {"function": "other"}), "finds no site"),
        (PlannedEdit("recompute_cond", site), "finds no site"),
    ]:
        with pytest.raises(PlanError, match=words):
            problem.compile((edit,))


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("shrink-tensorflow.md", tmp_path)
    assert names["shrunk"].fits and names["shrunk"].edits and tf.math.is_finite(names["loss"])
    assert names["again"].after.allocated_bytes == names["shrunk"].after.allocated_bytes
