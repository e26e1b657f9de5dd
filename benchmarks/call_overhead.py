"""The time of one call of a tiny jitted step, in a plain script and under `hloscope run --shrink`.

usage: python benchmarks/call_overhead.py [ROUNDS]

The step is so small that its time is nearly all dispatch. Each figure is the best of many batches of calls in a fresh
process, and the two ways take turns, so that other work on the machine falls on both alike.
"""

import re
import subprocess
import sys
import tempfile

SCRIPT = """
import timeit
import jax, jax.numpy as jnp

jax.config.update("jax_cpu_enable_async_dispatch", False)  # handing over to a thread only adds noise
step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w))
w, x = jnp.ones((8, 8)), jnp.ones((4, 8))
step(w, x)
print("microseconds", 1e6 * min(timeit.repeat(lambda: step(w, x), number=20, repeat=2000)) / 20)
"""
# The budget is so near that the step is compiled and judged by hloscope, and is not just waved through.
SHRINK = [sys.executable, "-m", "hloscope", "run", "--shrink", "--budget", "2KiB"]
WAYS = {"plain": [], "--shrink": [*SHRINK, "--"]}


def microseconds(launcher: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([*launcher, sys.executable, "-c", SCRIPT], cwd=folder, text=True)
    return float(re.findall(r"microseconds (\S+)", output)[0])


if __name__ == "__main__":
    rounds = [list(map(microseconds, WAYS.values())) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    for way, times in zip(WAYS, zip(*rounds, strict=True), strict=True):
        print(f"{way:10} {min(times):.1f} to {max(times):.1f} microseconds a call")
