"""What watching the resident arrays adds to a step of 10 ms.

usage: python benchmarks/resident_overhead.py [STEPS]

A difference of 1% is lost in the noise of two runs' wall times, so the two costs are measured apart, in the main
thread's processor time. The counts of the arrays are timed directly, and spread over the steps. What each call pays is
the difference between the fastest tenth of the steps with and without watching, which take turns in short blocks.
Each step is a small real one, and a sleep that brings it to 10 ms. The first steps have an allowance, shown apart.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from hloscope.runtime.agent.resident.watcher import Watcher
from hloscope.runtime.resident.block import watching

STEP_SECONDS, FIRST_STEPS, BLOCKS, BLOCK_STEPS = 0.01, 32, 30, 10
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


def processor_seconds(step: Step, steps: int) -> list[float]:
    times = []
    for _ in range(steps):
        end, start = time.monotonic() + STEP_SECONDS, time.thread_time()
        step()
        times.append(time.thread_time() - start)
        time.sleep(max(end - time.monotonic(), 0))
    return times


def counting_seconds(step: Step, steps: int) -> tuple[float, float]:
    """Gives the time of all counts in the first steps, and then the time for each step."""
    times, sample = [], Watcher._sample

    def timed(*arguments: Any) -> None:
        start = time.thread_time()
        sample(*arguments)
        times.append(time.thread_time() - start)

    with mock.patch.object(Watcher, "_sample", timed), watching({}):
        processor_seconds(step, FIRST_STEPS)
        first_seconds = sum(times)
        processor_seconds(step, steps)
    return first_seconds, (sum(times) - first_seconds) / steps


def call_seconds(step: Step) -> float:
    plain, watched = [], []
    with mock.patch.multiple(Watcher, _sample=lambda *arguments: None, finish=lambda *arguments: {}):
        for _ in range(BLOCKS):
            plain += processor_seconds(step, BLOCK_STEPS)
            with watching({}):
                watched += processor_seconds(step, BLOCK_STEPS)
    return statistics.quantiles(watched, n=10)[0] - statistics.quantiles(plain, n=10)[0]


def main(steps: int) -> None:
    for name, case in CASES.items():
        step = case()
        step()
        (first, counting), call = counting_seconds(step, steps), call_seconds(step)
        print(
            f"{name:32} {(call + counting) / STEP_SECONDS:.1%} of a step: {1e6 * call:.0f} microseconds for the call "
            f"and {1e6 * counting:.0f} for counting; {1e3 * first:.0f} ms in the first {FIRST_STEPS} steps",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
