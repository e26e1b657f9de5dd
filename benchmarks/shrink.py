"""Measures `shrink` on a real GPU, beside the plain program and a remedy written by hand.

usage: python benchmarks/shrink.py FILE.py:CASE...      a table, with the medians below it
       python benchmarks/shrink.py --out-of-memory      a step that fails, and runs after shrink

A case is a function of `fixed`, which says whether to apply the reference remedy. It returns a step, the shapes of its
arguments, and options for `jax.jit`. Leave the allocator at its default: `cuda_async` puts allocation into the timing.
"""

import importlib
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import hloscope

BUDGET = 1.1  # of the reference remedy's bytes
CALLS = 7


def filled(shapes):
    def fill(shape):
        if jnp.issubdtype(shape.dtype, jnp.floating):
            return 0.05 * jax.random.normal(jax.random.key(0), shape.shape, shape.dtype)
        # Every other layer of a stack runs, and a lone conditional takes its first branch.
        return (1 - jnp.arange(shape.size).reshape(shape.shape) % 2).astype(shape.dtype)

    return jax.tree.map(fill, shapes)


def measure(function, options, args):
    """MiB allocated, and the median milliseconds of a call."""
    compiled = jax.jit(function, **options).lower(*args).compile()
    sizes = compiled.memory_analysis()
    allocated = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    times = []
    for _ in range(CALLS):
        own = jax.block_until_ready(jax.tree.map(jnp.copy, args))  # the step may donate them
        began = time.perf_counter()
        jax.block_until_ready(compiled(*own))
        times.append(time.perf_counter() - began)
    return (allocated - sizes.alias_size_in_bytes) / 2**20, 1000 * statistics.median(times)


def compare(case):
    step, shapes, options = case(False)
    args = filled(shapes)
    fixed, _, fixed_options = case(True)
    reference = measure(fixed, fixed_options, args)
    began = time.perf_counter()
    shrunk = hloscope.shrink(jax.jit(step, **options), *shapes, budget=int(BUDGET * reference[0] * 2**20))
    frontier = shrunk.frontier
    search = (
        f"{time.perf_counter() - began:.0f} s, {len(frontier)} | {frontier.added_work[frontier.chosen].item():+.0%}"
    )
    return [measure(step, options, args), reference, measure(shrunk.function, shrunk.jit_options, args)], search


def table(names):
    print(
        "| Program | Plain | Reference remedy | `shrink` | Search, compilations | Estimated work |\n" + "|---" * 6 + "|"
    )
    ratios = []
    for name in names:
        file, case = name.rsplit(":", 1)
        sys.path.insert(0, str(Path(file).parent))
        results, search = compare(getattr(importlib.import_module(Path(file).stem), case))
        print(f"| `{case}` |", " | ".join(f"{mib:,.0f}, {ms:.1f}" for mib, ms in results), f"| {search} |", flush=True)
        plain, reference, shrunk = results
        ratios.append((plain[0] / shrunk[0], shrunk[1] / plain[1], shrunk[1] / reference[1]))
    memory, against_plain, against_reference = zip(*ratios, strict=True)
    print(
        f"Median: {statistics.median(memory):.1f} times less memory, {statistics.median(against_plain):.2f} of the time"
    )
    print(f"At worst {max(against_reference):.2f} of the reference remedy's time")


def out_of_memory():
    def loss(layers, x):
        def block(x, w):
            return x + 0.01 * jax.nn.gelu(x @ w[0]) @ w[1], None

        return jnp.mean(jax.lax.scan(block, x, layers)[0] ** 2)

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((64, 1024, 4096), (64, 4096, 1024), (32768, 1024))]
    up, down, x = filled(shapes)
    step = jax.jit(jax.value_and_grad(loss))
    try:
        jax.block_until_ready(step((up, down), x))
        sys.exit("The plain step fits this GPU, so this shows nothing.")
    except jax.errors.JaxRuntimeError as error:
        print("Plain:", str(error).partition("\n")[0])
    shrunk = hloscope.shrink(step, (up, down), x, budget="40GiB")
    print(shrunk, f"\nShrunk: the loss is {shrunk((up, down), x)[0]:.4g}")


if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    if sys.argv[1:] == ["--out-of-memory"]:
        out_of_memory()
    else:
        table(sys.argv[1:])
