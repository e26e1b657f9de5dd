"""What watching the resident arrays adds to a step of 10 ms.

usage: python benchmarks/resident_overhead.py [STEPS]

A difference of 1% is lost in the noise of two runs' wall times. So each step is a small real one and a sleep that
brings it to 10 ms, and the figure is the main thread's processor time, which is where all watching is done. Runs with
and without watching take turns, and the best of each counts. The first calls, which have an allowance, are shown apart.
"""

import contextlib
import sys
import time
from collections.abc import Callable

from hloscope.runtime.resident.block import watching

STEP_SECONDS, FIRST_STEPS, ROUNDS = 0.01, 32, 3
Step = Callable[[], object]


def jax_step(weights: int, *, leaks: bool) -> Step:
    import jax
    import jax.numpy as jnp

    update = jax.jit(lambda params, x: ([w * 0.9 for w in params], x + 1))
    params, x, history = [jnp.ones(8) * n for n in range(weights)], jnp.ones(1 << 14), []

    def step() -> None:
        params[:], result = update(params, x)
        result.block_until_ready()
        if leaks:
            history.append(result)

    return step


def keras_step() -> Step:
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(8) for _ in range(20))])
    forward, x = tf.function(lambda x: model(x), jit_compile=True), tf.ones((4, 8))
    return lambda: forward(x)


def eager_tensorflow_step() -> Step:
    import tensorflow as tf

    x = tf.ones(64)
    return lambda: sum([x] * 100, x)


CASES: dict[str, Callable[[], Step]] = {
    "JAX, 10 weights": lambda: jax_step(10, leaks=False),
    "JAX, 300 weights and a leak": lambda: jax_step(300, leaks=True),
    "Keras on TensorFlow, 20 layers": keras_step,
    "TensorFlow, 100 eager ops": eager_tensorflow_step,
}


def processor_seconds(step: Step, steps: int) -> float:
    total = 0.0
    for _ in range(steps):
        end, start = time.monotonic() + STEP_SECONDS, time.thread_time()
        step()
        total += time.thread_time() - start
        time.sleep(max(end - time.monotonic(), 0))
    return total


def measure(make: Callable[[], Step], steps: int, *, is_watched: bool) -> tuple[float, float]:
    step = make()
    step()
    with watching({}) if is_watched else contextlib.nullcontext():
        return processor_seconds(step, FIRST_STEPS), processor_seconds(step, steps) / steps


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, case in CASES.items():
        rounds = [[measure(case, count, is_watched=each) for each in (False, True)] for _ in range(ROUNDS)]
        plain, watched = ([min(times) for times in zip(*way, strict=True)] for way in zip(*rounds, strict=True))
        added = watched[1] - plain[1]
        print(
            f"{name:32} {1e6 * added:4.0f} microseconds a step ({added / STEP_SECONDS:.1%}) on {1e6 * plain[1]:.0f}, "
            f"and {1e3 * (watched[0] - plain[0]):.0f} ms for the first {FIRST_STEPS} steps",
            flush=True,
        )
