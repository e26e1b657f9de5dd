"""`shrink` on a TensorFlow function gives the same results, in less memory, and leaves TensorFlow as it was."""

import sys
import threading
import types

import numpy
import pytest
import tensorflow as tf

import hloscope
from hloscope.fixes.tensorflow import internals, reads
from hloscope.fixes.tensorflow.edited import EditedFunction
from hloscope.fixes.tensorflow.sites import Kind, Level
from hloscope.fixes.tensorflow.tracing import rewritten

RANDOM = numpy.random.default_rng(0)
X = tf.constant(RANDOM.normal(size=(512, 8)), tf.float32)
USE = tf.constant([True, False, True])


def weight():
    return tf.Variable(RANDOM.normal(size=(8, 8)) / 3, dtype=tf.float32)


def heavy(x, w):
    return tf.sin(tf.sin(tf.sin(x @ w) @ w) @ w)


def assert_close(found, wanted):
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
        numpy.testing.assert_allclose(tf.convert_to_tensor(a), tf.convert_to_tensor(b), rtol=1e-3, atol=1e-5)


def levels_for(function, *args):
    """The strongest edit of every conditional and loop."""
    flows = []
    tf.function(rewritten(function, {}, flows)).get_concrete_function(*args)
    return {flow.site: Level.IN_GROUPS if flow.site.kind is Kind.LOOP else Level.RECOMPUTED for flow in flows}


def recomputes(function, *args):
    """The gradient of a sine takes only a cosine, so a sine in a backward branch or body is a repeated one."""
    functions = function.get_concrete_function(*args).graph.as_graph_def().library.function
    return any(node.op == "Sin" for each in functions if "_grad_" in each.signature.name for node in each.node_def)


class Trainer:
    def __init__(self):
        self.w = weight()

    @tf.function(jit_compile=True, reduce_retracing=True)
    def step(self, x, use, rate=0.5):
        with tf.GradientTape() as tape:
            for i in range(3):
                if use[i]:
                    x = heavy(x, self.w)
            loss = tf.reduce_mean(x**2)
        self.w.assign_sub(rate * tape.gradient(loss, self.w))
        return loss


@pytest.fixture(scope="module")
def trained():
    """Editing its conditionals is enough for this budget, so the search does not go on to the compiled form."""
    trainer = Trainer()
    budget = hloscope.analyze(trainer.step, X, USE).allocated_bytes // 2
    return trainer, trainer.w.numpy(), hloscope.shrink(trainer.step, X, USE, budget=budget)


@pytest.mark.slow
def test_an_autograph_if_is_recomputed(trained):
    trainer, start, shrunk = trained
    assert shrunk.after.allocated_bytes < shrunk.before.allocated_bytes / 2
    (edit,) = shrunk.edits
    with open(__file__) as file:
        assert file.readlines()[edit.sources[0].line - 1].strip() == "if use[i]:"
    assert shrunk.verify(X, USE).difference < 1e-5
    assert numpy.array_equal(trainer.w, start)


@pytest.mark.slow
def test_the_result_trains_at_another_shape_with_the_users_options(trained):
    trainer, start, shrunk = trained
    wanted = trainer.step(X[:5], USE, rate=2.0), trainer.w.numpy()
    trainer.w.assign(start)
    assert_close((shrunk(X[:5], USE, rate=2.0), trainer.w.numpy()), wanted)
    assert not numpy.allclose(trainer.w, start)
    trainer.w.assign(start)
    assert shrunk.jit_options["jit_compile"] and shrunk.jit_options["reduce_retracing"]
    assert recomputes(tf.function(shrunk.function), X[:7], USE) and not recomputes(trainer.step, X[:5], USE)


@pytest.mark.slow
def test_a_bounded_loop_runs_in_groups_only_if_the_budget_needs_it():
    w, n = weight(), tf.Variable(11)

    def step(x):
        with tf.GradientTape() as tape:
            _, x = tf.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, tf.sin(h @ w)), (0, x), maximum_iterations=64)
        return tape.gradient(x, w)

    smallest = hloscope.shrink(step, X)
    assert "recompute_loop_groups" in [edit.kind for edit in smallest.edits]
    assert smallest.after.allocated_bytes < smallest.before.allocated_bytes / 4
    assert_close(smallest(X), step(X))
    enough = hloscope.shrink(step, X, budget=0.6 * smallest.before.allocated_bytes)
    assert enough.fits and enough.edits[-1].kind == "recompute_loop"


@pytest.mark.slow
def test_a_random_op_or_a_write_is_not_recomputed_and_the_notes_say_why(monkeypatch):
    w, calls = weight(), tf.Variable(0.0)

    def step(x, use):
        with tf.GradientTape() as tape:
            x = tf.cond(use[0], lambda: tf.nn.dropout(tf.sin(x) @ w, 0.5), lambda: x)
            x = tf.cond(use[2], lambda: tf.sin(x) @ w * calls.assign_add(1.0), lambda: x)
        return tape.gradient(x, w)

    planned = hloscope.shrink(step, X, USE)  # in the compiled form, the write is a plain value that can be repeated
    hlo = tf.function(planned.function, jit_compile=True).experimental_get_compiler_ir(X, USE)("hlo")
    assert planned.edits and hlo.count(" rng(") == 1 and planned.verify(X, USE).difference < 1e-5
    planned(X, USE)
    assert calls == 1

    calls.assign(0.0)
    monkeypatch.setitem(sys.modules, "jax", None)
    shrunk = hloscope.shrink(step, X, USE)
    assert not shrunk.edits
    assert "random numbers (RandomUniform)" in shrunk.notes[0] and "writes a variable" in shrunk.notes[1]
    assert shrunk.verify(X, USE).difference == 0 and calls == 0
    assert not recomputes(tf.function(rewritten(step, levels_for(step, X, USE))), X, USE)


def switch(x, w):
    return tf.switch_case(tf.size(x) % 2 + 1, [lambda: x, lambda: heavy(x, w)])


def cond_in_loop_with_an_array(x, w):
    states = tf.TensorArray(tf.float32, 3)
    for i in tf.range(3):
        if i != 1:
            x = tf.sin(x) @ w
        states = states.write(i, x)
    return states.stack()


def nested_function_in_nested_conds(x, w):
    inner = tf.function(lambda x: tf.sin(x @ w))
    return tf.cond(USE[0], lambda: tf.sin(tf.cond(USE[2], lambda: inner(x), lambda: x)) @ w, lambda: x)


def variable_assigned_before_the_backward_pass(x, w):
    x = tf.cond(USE[0], lambda: heavy(x, w), lambda: x)
    w.assign(2 * w)
    return x


@pytest.mark.parametrize(
    "forward",
    [switch, cond_in_loop_with_an_array, nested_function_in_nested_conds, variable_assigned_before_the_backward_pass],
)
def test_recomputing_gives_the_eager_gradient(forward):
    w, x = weight(), X[:4]
    start = w.numpy()

    def step(x):
        with tf.GradientTape(persistent=forward is switch) as tape:
            y = forward(x, w)
        return tape.gradient(y, w)

    edited = tf.function(rewritten(step, levels_for(step, x)))
    assert recomputes(edited, x)
    found = edited(x)
    w.assign(start)
    assert_close(found, step(x))


@pytest.mark.parametrize("trips", [0, 3, 7, 9])
def test_groups_stop_where_the_loop_did(trips):
    def counted(n):
        return tf.while_loop(lambda i: i < n, lambda i: i + 1, [0], maximum_iterations=7)

    n = tf.constant(trips)
    assert tf.function(rewritten(counted, levels_for(counted, n)))(n) == [min(trips, 7)]


def test_verify_sees_a_variable_that_ends_differently():
    w, steps = tf.Variable(1.0, name="w"), iter([1.0, 2.0])
    verification = EditedFunction(tf.function(lambda: [w.assign_add(next(steps)), None][1]), {}).verify((), {})
    assert verification.difference == 1 and "w:0" in verification.where and w == 1


def counting_loop(way):
    """The body counts the trips in one way, and the condition reads the count in another."""
    w, trips = weight(), tf.Variable(0.0)
    alias = type(trips)(shape=[], dtype=tf.float32, handle=tf.identity(trips.handle))
    write = {
        "in a function": lambda _: tf.function(lambda: trips.assign_add(1.0))(),
        "in a loop": lambda _: tf.while_loop(lambda i: i < 1, lambda i: [i + 1 + 0 * trips.assign_add(1.0)], [0.0])[0],
        "by an alias": lambda _: alias.assign_add(1.0),
        "as an argument": lambda given: given.assign_add(1.0),
        "in Python": lambda _: tf.py_function(lambda: trips.assign_add(1.0), [], tf.float32),
    }.get(way, lambda _: trips.assign_add(1.0))
    read = tf.function(lambda: trips < 5) if way == "read in a function" else lambda: trips < 5

    def step(x, given):
        def body(i, x):
            with tf.control_dependencies([write(given)]):
                return i + 1, tf.sin(x @ w)

        return tf.while_loop(lambda *_: read(), body, (0, x), maximum_iterations=9, parallel_iterations=1)[0]

    return step, trips


@pytest.mark.parametrize(
    "way", ["plainly", "read in a function", "in a function", "in a loop", "by an alias", "as an argument", "in Python"]
)
def test_a_variable_that_a_loop_writes_is_read_on_every_trip(way):
    step, trips = counting_loop(way)
    levels = dict.fromkeys(levels_for(step, X, trips), Level.READ_OUTSIDE)
    assert tf.function(rewritten(step, levels))(X, trips) == 5


def test_verify_sees_a_read_that_was_wrongly_moved(monkeypatch):
    step, trips = counting_loop("plainly")
    monkeypatch.setattr(reads.OutsideReads, "_stays", lambda *_: False)
    step = lambda x, step=step: step(x, None)  # noqa: E731
    assert EditedFunction(step, dict.fromkeys(levels_for(step, X), Level.READ_OUTSIDE)).verify((X,), {}).difference > 1


def test_a_conditionals_gradient_is_as_sparse_as_it_was():
    w = weight()

    def step(x, use):
        with tf.GradientTape() as tape:
            y = tf.cond(use, lambda: tf.sin(x @ w + tf.gather(w, [0])), lambda: x * tf.gather(w, [1] * 4))
        return tape.gradient(y, w)

    args = X[:4], USE[1]
    assert isinstance(tf.function(step)(*args), tf.IndexedSlices)
    assert EditedFunction(step, levels_for(step, *args)).verify(args, {}).difference < 1e-5


def test_verify_sees_a_sparse_result_made_dense_and_a_small_update_of_a_large_weight():
    forms = iter([lambda x: x, tf.convert_to_tensor])
    sparse = tf.function(lambda: next(forms)(tf.IndexedSlices(X[:2], tf.constant([0, 0]), tf.constant([3, 8]))))
    assert EditedFunction(sparse, {}).verify((), {}).difference > 1
    w, steps = tf.Variable(X), iter([1e-3, 2e-3])
    update = tf.function(lambda: [w.assign_add(next(steps) * tf.ones_like(X)), None][1])
    assert EditedFunction(update, {}).verify((), {}).difference == pytest.approx(1, rel=0.01)


class Holder:
    def forward(self, x):
        return x @ self.parts[0].w * self.scale


@pytest.mark.parametrize("as_method", [False, True])
def test_a_plain_function_sees_a_changed_object_and_is_traced_again_only_then(as_method):
    model, traces = Holder(), []
    model.parts, model.scale, model.history = [types.SimpleNamespace(w=X[:8])], numpy.ones(8, "float32"), []
    function, args = (model.forward, (X,)) if as_method else (Holder.forward, (model, X))
    shrunk = hloscope.shrink(function, *args)
    assert_close(shrunk(*args), model.forward(X))
    changes = [
        lambda: setattr(model.parts[0], "w", X[8:16]),
        lambda: model.scale.fill(3),
        lambda: model.history.append(1),
    ]
    for change in changes:
        change()
        assert_close(shrunk(*args), model.forward(X))
        traces.append(shrunk._edited._compiled._compiled)
    assert traces[0] is not traces[1] is traces[2] and "__getattribute__" not in vars(Holder)


def carrying(model, x):
    model.state = model.state + x
    return model.state


def logging(model, x):
    model.history.append(x * 2)
    return x


def counting(model, x):
    model.count += 1
    return x * model.count


@pytest.mark.parametrize(("function", "name"), [(carrying, "state"), (logging, "history"), (counting, "count")])
def test_a_plain_function_that_keeps_state_in_an_object_is_refused(function, name):
    model = Holder()
    model.state, model.history, model.count = X, [1], 0
    with pytest.raises(hloscope.HloscopeError, match=f"changes Holder.{name} at each call"):
        hloscope.shrink(function, model, X)
    assert model.state is X and model.history == [1]


def test_a_plain_function_may_build_a_layer_at_its_first_call():
    class Lazy(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.width = tf.keras.layers.Dense(4, activity_regularizer="l2"), None

        def call(self, x):
            self.width = self.width or x.shape[1]
            return self.dense(x) / self.width

    def step(model, x):
        return model(x) + sum(model.losses)

    model = Lazy()
    assert_close(hloscope.shrink(step, model, X)(model, X), step(model, X))


def test_a_nested_function_and_other_threads_are_traced_as_they_are():
    w, found = weight(), []
    inner = tf.function(lambda x: tf.cond(USE[0], lambda: tf.sin(tf.sin(x @ w)), lambda: x))

    def plain(x):
        with tf.GradientTape() as tape:
            y = inner(x)
        return tape.gradient(y, w)

    def trace_plainly():
        found.append(recomputes(tf.function(plain), X))

    def step(x):
        thread = threading.Thread(target=trace_plainly)
        thread.start()
        thread.join()
        return plain(x)

    assert recomputes(tf.function(rewritten(step, levels_for(plain, X))), X)
    trace_plainly()
    assert found == [False, False]


def test_nothing_stays_patched_after_an_error():
    def hooked():
        return internals.cond_v2.cond_v2, internals.while_v2.while_loop, internals.Function._call

    before = hooked()
    with pytest.raises(ZeroDivisionError):
        tf.function(rewritten(lambda: tf.cond(USE[0], lambda: 1 / 0, lambda: 1.0), {}))()
    assert hooked() == before
