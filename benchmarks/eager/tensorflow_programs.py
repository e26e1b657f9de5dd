"""TensorFlow programs that are small enough to measure op by op on a CPU. Each returns a function and its arguments."""

import tensorflow as tf

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def f32(*shape):
    return tf.TensorSpec(shape, tf.float32)


def weight(*shape):
    return tf.Variable(tf.fill(shape, 0.01))


def training(loss, weights, *batch):
    def step(*batch):
        with tf.GradientTape() as tape:
            value = loss(*batch)
        for variable, gradient in zip(weights, tape.gradient(value, weights), strict=True):
            variable.assign_sub(0.1 * gradient)
        return value

    return tf.function(step, jit_compile=True), batch


@program
def tf_perceptron():
    weights = [weight(128, 512), weight(512, 512), weight(512, 128)]

    def loss(x):
        for w in weights:
            x = tf.nn.gelu(x @ w)
        return tf.reduce_mean(tf.square(x))

    return training(loss, weights, f32(2048, 128))


@program
def tf_attention():
    weights = [weight(64, 64) for _ in range(3)]

    def loss(x):
        q, k, v = (x @ w for w in weights)
        scores = tf.matmul(q, k, transpose_b=True) / 8.0
        return tf.reduce_mean(tf.square(tf.nn.softmax(scores) @ v))

    return training(loss, weights, f32(8, 512, 64))


@program
def tf_recurrent():
    gate, candidate = weight(192, 128), weight(192, 128)

    def loss(xs):
        h = tf.zeros((xs.shape[1], 128))
        for x in tf.unstack(xs):
            both = tf.concat([x, h], 1)
            keep = tf.sigmoid(both @ gate)
            h = keep * h + (1 - keep) * tf.tanh(both @ candidate)
        return tf.reduce_sum(h)

    return training(loss, [gate, candidate], f32(10, 1024, 64))


@program
def tf_nearest_neighbours():
    def search(queries, points):
        products = tf.matmul(queries, points, transpose_b=True)
        distance = tf.reduce_sum(queries**2, 1, keepdims=True) - 2 * products + tf.reduce_sum(points**2, 1)
        return tf.reduce_min(tf.sqrt(tf.maximum(distance, 0.0)), 1)

    return tf.function(search, jit_compile=True), (f32(1024, 32), f32(2048, 32))
