"""A Keras plan is data: it finds its layers again in another build, or it says why it cannot be applied."""

import json
import subprocess
import sys
from dataclasses import replace

import keras
import numpy
import pytest
from keras import layers
from samples import ROOT
from training import run_examples

import hloscope
from hloscope.fixes.keras.edits import _found, _paths
from hloscope.fixes.keras.problem import KerasProblem
from hloscope.fixes.plan import Plan, PlanError, PlannedEdit, read_plans
from hloscope.fixes.starting import started

ON_JAX = keras.backend.backend() == "jax"
STORED = ROOT / "tests/stored/plan-1-keras.json"
X, Y = numpy.ones((64, 32, 4), "float32"), numpy.ones((64, 4), "float32")


class Block(layers.Layer):
    def build(self, shape):
        self.parts = [layers.Dense(32, "gelu"), layers.Dense(4)]
        self.parts[0].build(shape), self.parts[1].build((*shape[:-1], 32))

    def call(self, x):
        return self.parts[1](self.parts[0](x))


def built():
    """The stored plan was made for this model on TensorFlow. Keras gives its layers other names in every build."""
    stack = [layers.Dense(32), layers.Activation("gelu"), layers.Dense(4), Block(), layers.SimpleRNN(4)]
    model = keras.Sequential([keras.Input((32, 4)), *stack])
    model.compile("sgd", "mse", jit_compile=True)
    return model


@pytest.fixture(scope="module")
def plan():
    (plan,) = read_plans(STORED)
    return replace(plan, edits=tuple(edit for edit in plan.edits if not (ON_JAX and edit.kind == "read_once")))


@pytest.mark.slow
def test_the_stored_plan_is_applied_without_a_search_and_a_new_process_gets_the_same_program(
    plan, tmp_path, monkeypatch
):
    monkeypatch.delattr(KerasProblem, "proposals")
    built()  # This uses up the names that the new process will make up.
    shrunk = hloscope.shrink(built(), X, Y, plan=plan)
    assert len(shrunk.frontier) == 2 and shrunk.after.allocated_bytes < 0.8 * shrunk.before.allocated_bytes
    assert [line.partition("  #")[0] for edit in shrunk.edits[-3:] for line in edit.code.splitlines()] == [
        "hloscope.recompute(model.layers[4].cell)",
        "hloscope.recompute(model.layers[3])",
        "hloscope.recompute(model, runs=[(0, 3)])",
        "hloscope.recompute(model.layers[3].parts[0])",
    ]
    assert shrunk.edits[-1].summary.startswith("Inside what is recomputed")
    shrunk.plan.save(tmp_path / "plan.json")
    assert ON_JAX or json.loads((tmp_path / "plan.json").read_text()) == json.loads(STORED.read_text())
    script = (
        f"import runpy, sys, hloscope; sys.path.append({str(ROOT / 'tests')!r}); test = runpy.run_path({__file__!r});"
        "print(hloscope.shrink(test['built'](), test['X'], test['Y'], plan='plan.json').after.allocated_bytes)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"%d" % shrunk.after.allocated_bytes], done.stderr


class Holder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.grid, self._shown, self._hidden = [{"a": [layers.ReLU()]}], layers.ReLU(), layers.ReLU()

    @property
    def shown(self):
        return self._shown

    def call(self, x):
        return self._hidden(self._shown(self.grid[0]["a"][0](x)))


def test_a_layer_is_named_by_public_names_where_it_has_any_and_found_by_every_path():
    model = keras.Sequential([keras.Input((4,)), holder := Holder()])
    paths = _paths(model)
    wanted = {"grid[0]['a'][0]": holder.grid[0]["a"][0], "shown": holder.shown, "_hidden": holder._hidden}
    for path, layer in wanted.items():
        assert paths[id(layer)] == f"model.layers[0].{path}"
        by_position = f"model.layers[0]._layers[{holder._layers.index(layer)}]"
        assert _found(model, "model", by_position) is _found(model, "model", paths[id(layer)]) is layer
    assert _found(model, "model", "model.layers[0].show") is None


def whole(path, name, kind="recompute", **parameters):
    return PlannedEdit(kind, {"layer": path, "class": name}, parameters)


def run(start, *calls):
    return PlannedEdit("recompute", {"layer": "model", "class": "Sequential", "start": start, "calls": list(calls)})


@pytest.mark.slow
def test_a_damaged_plan_or_one_for_another_model_is_refused(tmp_path):
    problem, _ = started(built(), (X, Y), {}, None, str(tmp_path), None)
    cases = [
        ([whole("model.layers[0]", "Dense", "offload")], "is unknown"),
        ([whole("model.layers[0]", "Dense", "chunk")], "damaged"),
        ([PlannedEdit("recompute", {"layer": ["model"], "class": "Sequential"})], "damaged"),
        ([whole("model.layers[0]", "Dense", times=2)], "unknown parameter 'times'"),
        ([whole("model.layers[1]", "Dense")], "finds no site"),
        ([whole("model.layers[9]", "Dense")], "finds no site"),
        ([whole("model.layers[0:1][0]", "Dense")], "finds no site"),  # A path is not evaluated.
        ([run(1, "Dense", "Activation")], "finds no site"),
        ([run(4, "SimpleRNN", "Dense")], "finds no site"),
        ([run(0)], "empty"),
        ([run(-2, "Block")], "starts before"),
        ([run(0, "Dense", "Activation"), run(1, "Activation", "Dense")], "overlaps"),
        ([whole("model.layers[0]", "Dense", "recompute_steps", force_cell=False)], "no recurrent layer"),
        ([whole("model.layers[4]", "SimpleRNN", "recompute_steps")], "needs a parameter 'force_cell'"),
        ([whole("model.layers[4]", "SimpleRNN", "recompute_steps", force_cell=True)], "only a plain GRU"),
    ]
    if ON_JAX:
        cases.append(([whole("model.layers[4]", "SimpleRNN", "read_once")], "only for Keras on TensorFlow"))
    for edits, words in cases:
        with pytest.raises(PlanError, match=words):
            problem.compile(tuple(edits))


class Noisy(Block):
    def call(self, x):
        if ON_JAX:
            sys.modules["jax"].debug.callback(lambda: None)
            return super().call(x)
        return super().call(x) * sys.modules["tensorflow"].random.uniform(())


class Keeping(Block):
    def call(self, x):
        self.last = super().call(x)
        return self.last


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "words"), [(Noisy, "RandomUniform|it prints"), (Keeping, "self.last")])
def test_what_would_not_be_exact_is_left_out_of_a_search_and_refused_in_a_plan(kind, words):
    model = keras.Sequential([keras.Input((32, 4)), kind(name="unsafe"), Block(), Block(), Block()])
    model.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(PlanError, match=words):
        hloscope.shrink(model, X, X, plan=Plan("keras", "Sequential", (run(0, kind.__name__, "Block"),)))
    if kind is Noisy:
        budget_bytes = 0.8 * hloscope.analyze(model, X, X).allocated_bytes
        shrunk = hloscope.shrink(model, X, X, budget=budget_bytes)
        assert shrunk.fits and any('"unsafe"' in note for note in shrunk.notes)
        assert not any("did not compile" in note for note in shrunk.notes)
        assert hloscope.shrink(model, X, X, plan=shrunk.plan).after.allocated_bytes == shrunk.after.allocated_bytes


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("shrink-keras.md", tmp_path)
    assert names["shrunk"].fits and names["shrunk"].edits and int(names["model"].optimizer.iterations) == 1
    assert names["again"].after.allocated_bytes == names["shrunk"].after.allocated_bytes
