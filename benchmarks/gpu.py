"""On a GPU with JAX: measured eager peaks, and estimated against measured times.

usage: python benchmarks/gpu.py eager|times
"""

import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / part) for part in ("", "sample_dumps")]

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import jax_cases  # noqa: E402
from jax.ad_checkpoint import checkpoint_name  # noqa: E402

import hloscope  # noqa: E402


def eager():
    for name in ("cond_residuals", "fusion_fan_in", "scan_residuals", "transformer"):
        fn, shapes, _ = getattr(jax_cases, name)(False)
        analysis = hloscope.compare(fn, *shapes, steps=2)
        print(name, [step.peak_bytes >> 20 for step in analysis.eager.steps], "MiB", flush=True)
    print(analysis.footprint)


def milliseconds(fn, shapes):
    args = jax.tree.map(lambda s: jnp.full(s.shape, 1 if s.dtype == jnp.int32 else 0.01, s.dtype), shapes)
    step = jax.jit(fn)
    jax.block_until_ready(step(*args))
    start = time.perf_counter()
    for _ in range(10):
        result = step(*args)
    jax.block_until_ready(result)
    return 100 * (time.perf_counter() - start)


def blocks(lever):
    """Eight MLP blocks, with their activations kept, recomputed, offloaded or halved."""
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src="device", offload_dst="pinned_host"
    )

    def block(x, weights):
        up, down = weights
        if lever == "half_precision":
            up, down = up.astype(jnp.bfloat16), down.astype(jnp.bfloat16)
        h = checkpoint_name(x.astype(up.dtype) @ up, "h")
        return x + checkpoint_name(jnp.sin(h), "h") @ down, None

    wrapped = {"recompute": jax.checkpoint(block), "offload": jax.checkpoint(block, policy=policy)}.get(lever, block)

    def loss(ws, x):
        return jnp.mean(jax.lax.scan(wrapped, x, ws)[0] ** 2)

    f32 = jax_cases.f32
    return jax.grad(loss), ((f32(8, 1024, 4096), f32(8, 4096, 1024)), f32(16384, 1024))


def times():
    fn, shapes = blocks(None)
    answer = hloscope.fit(hloscope.analyze(fn, *shapes), budget="1GiB")
    base = milliseconds(fn, shapes)
    print(f"blocks: estimated {1000 * answer.step_seconds:.1f} ms, measured {base:.1f}")
    for lever in answer.levers[:3]:
        fn, shapes = blocks(lever.lever)
        saved = answer.allocated_bytes - hloscope.analyze(fn, *shapes).allocated_bytes
        print(
            f"  {lever.lever}: saves {lever.saving_bytes >> 20} MiB predicted, {saved >> 20} actual;",
            f"adds {1000 * lever.added_seconds:.1f} ms estimated, {milliseconds(fn, shapes) - base:.1f} measured",
            flush=True,
        )
    for name in ("cond_residuals", "scan_residuals", "conv_net", "transformer"):
        (fn, shapes, _), (fixed, _, _) = map(getattr(jax_cases, name), (False, True))
        answer, base = hloscope.fit(hloscope.analyze(fn, *shapes), budget="1GiB"), milliseconds(fn, shapes)
        print(
            f"{name}: estimated {1000 * answer.step_seconds:.1f} ms, measured {base:.1f}; recomputing adds",
            f"{1000 * answer.levers[0].added_seconds:.1f} estimated, {milliseconds(fixed, shapes) - base:.1f} measured",
            flush=True,
        )


if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    {"eager": eager, "times": times}[sys.argv[1]]()
