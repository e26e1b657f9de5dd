"""Random steps of loops, conditionals and nested functions train alike with random edits.

For many more steps, set HLOSCOPE_SEEDS to their number.
"""

import random

import keras
import numpy
import pytest
import tensorflow as tf
from training import assert_trained_alike, seeds, values

from hloscope.fixes.tensorflow import tracing
from hloscope.fixes.tensorflow.sites import Level, Site
from hloscope.fixes.tensorflow.tracing import rewritten
from hloscope.model.hlo import Source

ROWS = 4


class Program:
    """Its parts are functions from x to x. The same seed gives the same program, with variables of its own."""

    def __init__(self, seed):
        self.rng, numbers = random.Random(seed), numpy.random.default_rng(seed)
        self.weights = [tf.Variable(numbers.normal(size=(ROWS, ROWS)) / 2, dtype=tf.float32) for _ in range(3)]
        self.counters = [tf.Variable(0.0, trainable=False) for _ in range(2)]
        self.generator = tf.random.Generator.from_seed(seed)
        self.is_compiled = self.rng.random() < 0.5
        self.forward = self.sequence([self.rng.choice([self.loop, self.cond])(1), self.part(0)])
        kind = self.rng.choice([keras.optimizers.Adam, keras.optimizers.RMSprop, keras.optimizers.Adagrad])
        self.optimizer = kind(0.02, epsilon=1e-3, weight_decay=self.rng.choice([None, 0.5]))
        self.optimizer.build(self.weights)
        self.variables = [*self.weights, *self.counters, self.generator.state, *self.optimizer.variables]

    def step(self, x):
        for counter in self.counters:
            counter.assign(0.0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.forward(x) - 1) ** 2) + 0.1 * tf.reduce_sum(tf.gather(self.weights[0], [0, 0]))
        pairs = zip(tape.gradient(loss, self.weights), self.weights, strict=True)
        self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        return loss

    def sequence(self, parts):
        def run(x):
            for part in parts:
                x = part(x)
            return x

        return run

    def block(self, depth):
        return self.sequence([self.part(depth) for _ in range(self.rng.randint(1, 2))])

    def part(self, depth):
        if depth < 3 and self.rng.random() < 0.4:
            return self.rng.choice([self.loop, self.cond, self.call])(depth + 1)
        w, counter, rows = self.rng.choice(self.weights), self.rng.choice(self.counters), [0, 1, 1, 0]
        return self.rng.choice(
            [
                lambda x: tf.sin(x @ w),
                lambda x: tf.tanh(x @ w) + x / 2,
                lambda x: tf.sin(x + tf.gather(w, rows)),
                lambda x: tf.sin(x * tf.nn.embedding_lookup(tf.convert_to_tensor(w), rows)),
                lambda x: x + tf.gather_nd(w + 0 if self.is_compiled else w, [[row] for row in rows]),  # not in XLA
                lambda x: x * tf.cos(counter / 4),
                lambda x: x + tf.sin(counter.assign_add(1.0)),
                lambda x: x + 0.1 * self.generator.normal([ROWS, ROWS]),
            ]
        )

    def loop(self, depth):
        body, trips, bound = self.block(depth), self.rng.randint(0, 5), self.rng.randint(3, 6)
        read, written = self.rng.choice(self.counters), self.rng.choice(self.counters)
        below = lambda: read < 4  # noqa: E731
        condition = self.rng.choice(
            [
                lambda i: i < trips,
                lambda i: i < trips,
                lambda i: below(),
                lambda i: tf.function(below, autograph=False)(),
                lambda i: tf.cond(i < 9, below, lambda: False),
                lambda i: below() if self.is_compiled else written.assign_add(1.0) < 5,  # nor is this
            ]
        )
        if self.rng.random() < 0.3:
            body = self.sequence([body, lambda x: x + 0 * written.assign_add(1.0)])
        trip = lambda i, x: (i + 1, tf.ensure_shape(body(x), x.shape))  # noqa: E731
        options = {"maximum_iterations": bound, "parallel_iterations": 1}
        return lambda x: tf.while_loop(lambda i, _: condition(i), trip, (0, x), **options)[1]

    def cond(self, depth):
        first, second = self.block(depth), self.block(depth) if self.rng.random() < 0.7 else tf.identity
        if self.rng.random() < 0.3:
            return lambda x: tf.switch_case(tf.cast(x[0, 0] > 0, tf.int32), [lambda: first(x), lambda: second(x)])
        return lambda x: tf.cond(x[0, 1] > 0, lambda: first(x), lambda: second(x))

    def call(self, depth):
        return tf.function(self.block(depth), autograph=False)


class RandomLevels(dict):
    """All the loops above are on one line, so the test numbers the sites, and each gets a level of its own."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def get(self, site, default):
        return self.setdefault(site, self.rng.choice([*Level, Level.RECOMPUTED]))


@pytest.mark.parametrize("seed", seeds(2, 11))
@pytest.mark.slow
def test_no_edit_changes_how_a_random_step_trains(seed, monkeypatch):
    plain, edited = Program(seed), Program(seed)
    numbers, levels, flows = iter(range(10**6)), RandomLevels(seed), []
    monkeypatch.setattr(tracing, "_users_line", lambda kind: (Site(kind, Source("step", next(numbers))), "step"))
    batches = tf.unstack(numpy.random.default_rng(seed).normal(size=(3, ROWS, ROWS)).astype("float32"))
    starts, options = values(plain.variables), {"jit_compile": plain.is_compiled, "autograph": False}
    try:
        wanted = list(map(tf.function(plain.step, **options), batches))
    except (tf.errors.OpError, ValueError) as error:
        assert "resource" in str(error).lower()
        pytest.skip("TensorFlow refuses the original, in which a conditional hands out a resource")
    step = tf.function(edited.step, autograph=False)
    tf.function(rewritten(step, {}, flows)).get_concrete_function(batches[0])
    if any(flow.side_effects for flow in flows):  # as in the search, such a loop is not grouped
        levels.get = lambda site, default: min(RandomLevels.get(levels, site, default), Level.RECOMPUTED)
    found = list(map(tf.function(rewritten(step, levels), **options), batches))
    numpy.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)
    assert_trained_alike(range(len(starts)), starts, values(plain.variables), values(edited.variables), 2e-3)
