"""Compiles each example of docs/problems.md before and after its fix, and prints rows for docs/method.md.

usage: python benchmarks/problems.py JAX|TensorFlow [CAUSE ...]
"""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / part) for part in ("", "tests")]

import numpy  # noqa: E402
from problem_examples import examples  # noqa: E402

import hloscope  # noqa: E402


def same_results(example):
    import jax

    results = [jax.tree.leaves(jax.jit(fn)(*args)) for fn, *args in map(example.build, (False, True))]
    return all(numpy.allclose(a, b, atol=1e-2 * numpy.abs(a).max()) for a, b in zip(*results, strict=True))


def main(framework, *causes):
    for example in examples():
        if example.framework != framework or example.cause not in (causes or [example.cause]):
            continue
        try:
            before, after = (hloscope.analyze(*example.build(fixed)) for fixed in (False, True))
            same = same_results(example) if framework == "JAX" else ""
        except (hloscope.HloscopeError, ValueError) as error:
            print(f"| `{example.cause}` | not run: {str(error)[:80]} |")
            continue
        found = [finding for finding in before.findings if finding.cause == example.cause]
        predicted = f"{(before.allocated_bytes - found[0].saving_bytes) / 2**20:.0f}" if found else "not found"
        figures = f"{before.allocated_bytes / 2**20:.0f} → {after.allocated_bytes / 2**20:.0f} ({predicted})"
        print(f"| `{example.cause}` | {figures} | {same} |", [finding.cause for finding in before.findings], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
