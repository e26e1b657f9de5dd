"""Seeded Keras models, optimizers and edits. The same seed gives the same weights and the same random draws."""

import random

import keras
import numpy
from keras import layers, ops

import hloscope

TOKENS, LENGTH, WIDTH, BATCH = 7, 5, 4, 6


class Masking(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True


class Nested(Masking):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        y = x
        for part in self.parts:
            y = part(y)
        self.add_loss(0.1 * ops.mean(ops.cast(y, "float32") ** 2))
        return x + y


class Lookup(Masking):
    """Gathers repeated rows of a table, in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def build(self, shape):
        self.table = self.add_weight(shape=(TOKENS, WIDTH), initializer="random_normal")

    def call(self, x):
        def rows(shift=0):
            return ops.take(self.table, (ops.arange(LENGTH) + shift) % 2, axis=0)

        if self.way == "branch":
            return ops.cond(ops.size(x) > 0, lambda: x + rows(), lambda: x)
        if self.way == "loop":
            start = (0, x)
            step = lambda i, x: (i + 1, ops.tanh(x + rows(i)))  # noqa: E731
            if keras.backend.backend() == "jax":
                return ops.fori_loop(0, 2, lambda i, x: step(i, x)[1], x)
            return ops.while_loop(lambda i, _: i < 2, step, start, maximum_iterations=2)[1]
        if self.way == "tied":
            return ops.tanh((x + rows()) @ ops.transpose(self.table)) @ self.table
        return x * (1 + rows()) + rows(1) if self.way == "twice" else x + rows()


class Table(layers.Layer):
    """Hands its weight on, so that a later layer's sparse gradient comes back through it."""

    def build(self, shape):
        self.table = self.add_weight(shape=(TOKENS, WIDTH), initializer="random_normal")

    def call(self, x):
        return ops.convert_to_tensor(self.table) + ops.zeros((TOKENS, WIDTH), x.dtype)


class Forked(Masking):
    """Its second result is never used, so `spare` gets no gradient."""

    def __init__(self):
        super().__init__()
        self.used, self.spare = layers.Dense(WIDTH, "tanh"), layers.Dense(WIDTH)

    def call(self, x):
        return self.used(x), self.spare(x)


class Outer(Masking):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        y = self.inner(x)
        return y[0] if isinstance(y, tuple) else x + ops.take(y, ops.arange(LENGTH) % 2, axis=0)


class ScaledByLosses(Masking):
    def __init__(self, earlier):
        super().__init__()
        self.losses_so_far = lambda: [loss for layer in earlier for loss in layer.losses]

    def call(self, x):
        return x * ops.cast(1 + ops.tanh(sum(self.losses_so_far(), 0.0)), x.dtype)


def squares(x):
    """Keras cannot add a float16 loss to the others."""
    return 0.01 * ops.sum(ops.cast(x, "float32") ** 2)


def random_layer(rng, earlier, depth=0):
    def recurrent():
        kind = rng.choice([layers.GRU, layers.LSTM, layers.SimpleRNN])
        return kind(WIDTH, return_sequences=True, dropout=rng.choice([0, 0.3]), go_backwards=rng.random() < 0.3)

    makers = [
        lambda: layers.Dense(WIDTH, "tanh", kernel_regularizer=rng.choice([None, "l2"]), trainable=rng.random() < 0.9),
        lambda: layers.Dense(WIDTH, "gelu", activity_regularizer=squares),
        lambda: layers.Dropout(0.3),
        lambda: layers.GaussianNoise(0.1),
        lambda: layers.BatchNormalization(momentum=0.5),
        lambda: layers.LayerNormalization(),
        lambda: Lookup(rng.choice(["once", "twice", "tied", "branch", "loop"])),
        lambda: Outer(rng.choice([Table, Forked])()),
        recurrent,
    ]
    if earlier:
        makers += [lambda: rng.choice(earlier), lambda: ScaledByLosses(list(earlier))]
    if depth < 2:
        makers.append(lambda: Nested([random_layer(rng, earlier, depth + 1) for _ in range(2)]))
    return rng.choice(makers)()


def random_optimizer(rng):
    """The epsilons are large, so that a gradient that is all rounding does not become a whole step."""
    options = {"learning_rate": 0.02, "weight_decay": rng.choice([None, 0.5])}
    options |= rng.choice([{}, {}, {"clipnorm": 0.1}, {"global_clipnorm": 0.5}, {"use_ema": True}])
    name = rng.choice(["SGD", "Adam", "Adam", "RMSprop", "Adagrad", "Nadam", "Adamax"])
    return getattr(keras.optimizers, name)(**options, **({"momentum": 0.9} if name == "SGD" else {"epsilon": 1e-3}))


def random_model(seed):
    """The compiled model, and whether it has mixed precision."""
    rng = random.Random(seed)
    keras.utils.set_random_seed(seed)
    is_mixed = rng.random() < 0.15
    keras.config.set_dtype_policy("mixed_float16" if is_mixed else "float32")
    try:
        tokens = keras.Input((LENGTH,), BATCH, dtype="int32")
        embedding = layers.Embedding(TOKENS, WIDTH, mask_zero=rng.random() < 0.5, embeddings_initializer="he_normal")
        x, used = embedding(tokens), []
        for _ in range(rng.randint(2, 4)):
            used.append(random_layer(rng, used))
            x = used[-1](x)
            if rng.random() < 0.15:
                x = layers.Add()([x, embedding(tokens)])
        model = keras.Model(tokens, layers.Dense(2, dtype="float32")(layers.GlobalAveragePooling1D()(x)))
        is_compiled = rng.random() < 0.5 or keras.backend.backend() == "jax"
        optimizer = random_optimizer(rng)
        if is_mixed:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
        model.compile(optimizer, "mse", jit_compile=is_compiled)
    finally:
        keras.config.set_dtype_policy("float32")
    return model, is_mixed


def edit_at_random(model, seed):
    """Layers at any depth are recomputed or read their weights once. So are runs of the model, also nested."""
    rng = random.Random(seed)
    for layer in model._flatten_layers(include_self=False):
        if (draw := rng.random()) < 0.7 and not isinstance(layer, layers.InputLayer):
            hloscope.recompute(layer, runs=[] if draw < 0.15 else None)
    count = len(model.layers) - 1
    start, stop = sorted(rng.sample(range(count + 1), 2))
    hloscope.recompute(model, runs=rng.choice([None, [], [(start, stop)], [(0, count), (start, stop)]]))


def batches(seed):
    rng = numpy.random.default_rng(seed)
    for _ in range(3):
        tokens = rng.integers(TOKENS, size=(BATCH, LENGTH), dtype="int32")
        tokens[:, 0] = 1  # so that no row is all masked
        yield tokens, rng.normal(size=(BATCH, 2)).astype("float32")
