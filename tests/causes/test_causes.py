"""Each cause has a real dump that shows it and a near miss that does not, on either side of its threshold."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from samples import MIB, SAMPLES, file_of

import hloscope
from hloscope.causes.catalog import CAUSES
from hloscope.eager.verdict import verdict
from hloscope.model.eager import Eager

KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
FLAG = jax.ShapeDtypeStruct((), "bool")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def sample(name):
    return partial(hloscope.load, SAMPLES / name)


def heavy(x, w):
    return jnp.sin(jnp.sin(x @ w) @ w)


def update_beside(state_kib, other_kib):
    return hloscope.analyze(lambda state, other: state * other[0], f32(state_kib, 256), f32(other_kib * 256))


def averaging(length):
    """An odd length cannot be split over the devices."""
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    rows, whole = (jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["data"], []))
    step = jax.jit(lambda state, x: state + x.sum(), in_shardings=(whole, rows), out_shardings=whole)
    return hloscope.analyze(step, f32(length, 63), f32(64))


def conditionals(count, branch=heavy):
    def loss(w, x, use):
        for _ in range(count):
            x = lax.cond(use, branch, lambda x, w: x * 0.5, x, w)
        return x.sum()

    return hloscope.analyze(jax.grad(loss), f32(64, 64), f32(8192, 64), FLAG)


def branches(heavy_rows, light_rows, beside_rows=0):
    def branch(rows):
        return lambda x: jnp.sort(jnp.sin(jnp.arange(rows)[:, None] * x), axis=0)[1]

    def step(x, use, beside):
        return lax.cond(use, branch(heavy_rows), branch(light_rows), x) + beside[0]

    return hloscope.analyze(step, f32(256), FLAG, f32(beside_rows + 1, 256))


def skipped_update(otherwise):
    def step(state, grads, apply):
        total = grads + jnp.sin(state)
        return lax.cond(apply, lambda: (state - total, jnp.zeros_like(total)), lambda: otherwise(state, total))

    return hloscope.analyze(step, f32(1024, 256), f32(1024, 256), FLAG)


def batched_conditional(predicate_axis):
    def one(x, rare):
        return lax.cond(rare.any(), lambda: jnp.sort(x @ x.T) @ x, lambda: x)

    step = jax.vmap(one, (0, predicate_axis))
    return hloscope.analyze(step, f32(8, 256, 16), jax.ShapeDtypeStruct((8,), "bool"))


def scanned(body, transform=jax.grad):
    def loss(w, x):
        return lax.scan(lambda h, _: (body(h, w), None), x, None, length=16)[0].sum()

    return hloscope.analyze(transform(loss), f32(64, 64), f32(1024, 64))


def updating_loop(reads_old_state):
    def body(i, carry):
        state, total = carry
        new = state.at[i].set(total)
        return new, total + (state if reads_old_state else new)[i + 1]

    return hloscope.analyze(lambda state: lax.fori_loop(0, 8, body, (state, state[0]))[1], f32(1024, 256))


def long_loop(trips, kib):
    return hloscope.analyze(
        lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, None, length=trips)[0], f32(kib, 256)
    )


def variable_in_loop(read):
    import tensorflow as tf

    variable = tf.Variable(tf.ones((128, 128)))

    def step(x):
        with tf.GradientTape() as tape:
            w = read(variable)
            _, h = tf.while_loop(lambda *_: True, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x), maximum_iterations=16)
        return tape.gradient(h, variable)

    return hloscope.analyze(tf.function(step, jit_compile=True, autograph=False), tf.ones((128, 128)))


def history(beside_kib):
    def step(x, beside):
        return lax.scan(lambda h, _: (jnp.sin(h), h), x + beside[0], None, length=256)[1]

    return hloscope.analyze(step, f32(256), f32(beside_kib, 256))


def rounds(count):
    def step(v):
        for _ in range(count):
            v, rows = lax.scan(lambda c, _: (c * 0.5 + 1, c), v, None, length=32)
            v += rows.max(axis=0)
        return v

    return hloscope.analyze(step, f32(4096))


def running_sum(terms):
    def step(x, ws):
        return sum(jnp.tanh(x @ w) for w in ws)

    return hloscope.analyze(step, f32(4096, 64), [f32(64, 64)] * terms)


def twice(scale):
    def step(x, ws):
        state = jnp.ones((1024, 1))
        for rows in (x, x * scale if scale else x):
            for w in ws:
                state = jnp.sort(jnp.sin(rows @ w) * state)[:, :1]
        return state

    return hloscope.analyze(step, f32(1024, 16), [f32(16, 256)] * 8)


def layers(transform):
    def loss(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x.sum()

    return hloscope.analyze(transform(loss), [f32(64, 64)] * 8, f32(4096, 64))


def independent_terms(count):
    def step(x, ws, u):
        h = x
        for w in ws:
            h = jnp.tanh(h @ u + jnp.sin(x @ w))
        return h

    return hloscope.analyze(step, f32(4096, 64), [f32(64, 64)] * count, f32(64, 64))


def widened(times):
    def step(x, w):
        return jnp.sort(x @ w)[:, :64]

    return hloscope.analyze(step, f32(4096, 64), f32(64, 64 * times))


def normalised_in_place(loop_reads_only_argument=False, result_reads_argument=False):
    def step(scores):
        weights = jnp.exp(scores)
        factors = scores if loop_reads_only_argument else weights
        normalised = weights / lax.fori_loop(0, 4, lambda i, total: total + scores[i] * factors[i], 0.0)
        return scores + normalised if result_reads_argument else normalised

    return hloscope.analyze(jax.jit(step, donate_argnums=0), f32(1 << 18))


CASES = {
    "cond_residuals": (partial(conditionals, 4), partial(conditionals, 4, lambda x, w: x * 2)),
    "cond_as_select": (partial(batched_conditional, 0), partial(batched_conditional, None)),
    "cond_passthrough": (
        partial(skipped_update, lambda state, total: (state, total)),
        partial(skipped_update, lambda state, total: (state * 2, total * 2)),
    ),
    "cond_reserved_branch": (partial(branches, 3500, 1000), partial(branches, 2500, 1000)),
    "cond_reserved_branch, by share": (partial(branches, 1000, 10, 3500), partial(branches, 1000, 10, 4500)),
    "loop_residuals": (partial(scanned, heavy), partial(scanned, heavy, lambda loss: loss)),
    "stacked_weights": (partial(variable_in_loop, lambda v: v), partial(variable_in_loop, lambda v: v.read_value())),
    "stacked_output": (partial(history, 700), partial(history, 800)),
    "stacked_output, written asynchronously": (sample("planned_history"), partial(history, 800)),
    "early_schedule, of loops": (partial(rounds, 4), partial(rounds, 1)),
    "loop_copy": (partial(updating_loop, True), partial(updating_loop, False)),
    "donation_defeated": (normalised_in_place, partial(normalised_in_place, loop_reads_only_argument=True)),
    "donation_defeated, in any order": (normalised_in_place, partial(normalised_in_place, result_reads_argument=True)),
    "dynamic_bound": (sample("tf_routed_experts"), sample("tf_cond_residuals")),
    "padding": (sample("tpu_padded_table"), sample("tpu_scan_residuals")),
    "gathered": (sample("cpu_sharded_gather"), sample("gpu_healthy")),
    "replicated": (partial(averaging, 4096), partial(averaging, 4095)),
    "workspace": (sample("gpu_large_workspace"), sample("gpu_usual_workspace")),
    "merged_recompute": (partial(twice, None), partial(twice, 2)),
    "saved_activations": (partial(layers, jax.grad), partial(layers, lambda loss: loss)),
    "fusion_fan_in": (partial(running_sum, 4), partial(running_sum, 3)),
    "fusion_fan_out": (sample("gpu_fusion_fan_out"), sample("gpu_fusion_fan_out_fixed")),
    "early_schedule": (partial(independent_terms, 5), partial(independent_terms, 2)),
    "missing_donation": (partial(update_beside, 560, 8880), partial(update_beside, 450, 9100)),
    "missing_donation, by size": (partial(update_beside, 64, 1), partial(update_beside, 60, 1)),
    "large_intermediate": (partial(widened, 3), partial(widened, 1)),
    "large_constant": (sample("gpu_captured_constant"), sample("gpu_captured_constant_fixed")),
    "sequential_loop": (partial(long_loop, 500, 1), partial(long_loop, 499, 1)),
    "sequential_loop, beside a fused workspace": (sample("planned_tiny_trips"), sample("planned_history")),
    "sequential_loop, by size": (partial(long_loop, 500, 1024), partial(long_loop, 500, 1025)),
}


def causes(analysis):
    return [finding.cause for finding in analysis.findings]


@pytest.mark.parametrize("case", CASES)
def test_a_cause_is_found_and_its_near_miss_is_not(case):
    cause, (shown, missed) = case.partition(",")[0], CASES[case]
    assert cause in causes(shown())
    assert cause not in causes(missed())


def test_every_cause_has_a_case():
    tested_below = {"fragmentation", "recompiled"}
    assert {case.partition(",")[0] for case in CASES} | tested_below == set(CAUSES)


@pytest.mark.parametrize(("loss", "is_found"), [(0.09, False), (0.11, True)])
def test_fragmentation(copy_of, loss, is_found):
    folder = copy_of("gpu_fusion_fan_in")
    file_of(folder, "values.txt").unlink()  # it states the total
    plan, extra_bytes = file_of(folder, "buffer-assignment.txt"), int(loss * 912 * MIB)
    heap = re.compile(r"(?<=size )\d+(?=.*preallocated-temp)")
    plan.write_text(heap.sub(lambda size: str(int(size[0]) + extra_bytes), plan.read_text()))
    assert ("fragmentation" in causes(hloscope.load(folder))) == is_found


@pytest.mark.parametrize(("shapes", "is_found"), [(2, False), (3, True)])
def test_recompiled(tmp_path, shapes, is_found):
    for rows in range(shapes):
        jax.jit(heavy).lower(f32(8 + rows, 4), f32(4, 4)).compile({"xla_dump_to": str(tmp_path)})
    assert hloscope.scan([tmp_path]).recompiled.any() == is_found


def test_one_conditional_is_told_to_split_the_batch_and_several_to_checkpoint():
    assert "Split the batch" in conditionals(1).findings[0].remedy
    assert "Checkpoint every branch" in conditionals(4).findings[0].remedy


def test_a_loop_that_stacks_only_its_inputs_is_told_to_nest():
    assert "Checkpoint the body" in scanned(heavy).findings[0].remedy
    assert "outer and an inner" in scanned(jax.checkpoint(heavy)).findings[0].remedy


@pytest.mark.parametrize(
    ("allocated_mib", "expected"), [(149, "not_inflated"), (151, "depends"), (299, "depends"), (301, "inflated")]
)
def test_the_verdict_turns_at_one_and_a_half_times(allocated_mib, expected):
    assert verdict(allocated_mib * MIB, Eager("measured", 100 * MIB, 200 * MIB)) == expected


@pytest.mark.parametrize(("gap_bytes", "expected"), [(MIB - 1, "not_inflated"), (MIB, "inflated")])
def test_the_verdict_needs_a_gap_of_a_mebibyte(gap_bytes, expected):
    assert verdict(1000 + gap_bytes, Eager("measured", 1000, 1000)) == expected
