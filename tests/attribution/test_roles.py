"""Where the memory goes: roles and layers, against the sizes of each program's own weights and state."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from samples import MIB, SAMPLES, file_of

import hloscope
from hloscope.attribution.arguments import classify_arguments
from hloscope.attribution.dependence import parameters_in, trace_dependence
from hloscope.frameworks.identify import identify
from hloscope.parse.hlo import parse_module

ROWS, WIDTH = 2048, 128


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def size_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def trained(loss, params, x, tx=None):
    """The arguments' names say nothing, so only data flow can tell their roles."""
    tx = tx or optax.adam(1e-3)

    def step(a, b, c):
        updates, b = tx.update(jax.grad(loss)(a, c), b, a)
        return optax.apply_updates(a, updates), b

    state = jax.eval_shape(tx.init, params)
    return hloscope.analyze(jax.jit(step, donate_argnums=(0, 1)), params, state, x), state


def mlp(params, x):
    for layer in params:
        x = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
    return jnp.mean(x**2)


def mlp_params(count=4, width=WIDTH):
    return [{"up": f32(width, 2 * width), "down": f32(2 * width, width)}] * count


def names_of(layer):
    return sorted(child.name for child in layer.children)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)),
        optax.sgd(0.1),
        optax.adafactor(0.1),
        optax.apply_if_finite(optax.sgd(0.1, momentum=0.9), 3),
    ],
    ids=["clipped adamw", "sgd", "adafactor", "in a conditional"],
)
def test_weights_and_state_are_told_apart_by_data_flow(tx):
    analysis, state = trained(mlp, mlp_params(), f32(ROWS, WIDTH), tx)
    assert sum(analysis.roles.values()) == analysis.peak_bytes
    assert analysis.roles["weights"] == pytest.approx(size_of(mlp_params()), abs=64)
    assert analysis.roles["optimizer_state"] == pytest.approx(size_of(state), abs=256)
    assert analysis.roles["inputs"] == pytest.approx(ROWS * WIDTH * 4, abs=256)
    assert analysis.roles["activations"] >= 3 * ROWS * 2 * WIDTH * 4


def test_each_call_of_one_function_passes_on_its_own_arguments():
    @jax.jit
    def swapped(first, second):
        return jnp.sin(second), jnp.cos(first)

    def step(a, b, c, d):
        everything = a * b * c * d  # once all have a first reader, calls are no longer walked one by one
        return everything, *swapped(a, b), *swapped(c + d, a)

    module = hloscope.analyze(step, *[f32(8)] * 4)._explanation.dump.unoptimised
    assert [op.opcode for op in module.entry.instructions.values()].count("call") == 2
    results = trace_dependence(module, identify(module)).results
    assert [sorted(parameters_in(bits)) for _, bits in results] == [[0, 1, 2, 3], [1], [0], [0], [2, 3]]


def test_the_optimised_module_alone_tells_the_same_roles_without_opening_every_fusion():
    whole = hloscope.load(SAMPLES / "gpu8_replicated_adam")._explanation
    module = parse_module(file_of(SAMPLES / "gpu8_replicated_adam", "after_optimizations.txt").read_text())
    assert classify_arguments(module, identify(module), {}).roles == whole.roles.arguments.roles
    fusions = [op.callees()[0] for op in module.instructions() if op.opcode == "fusion"]
    assert 0 < sum(name in module.computations._parsed for name in fusions) < len(fusions)


def test_a_batch_with_a_weights_shape_is_still_an_input():
    analysis, _ = trained(lambda ws, x: jnp.sum(jnp.tanh(x @ ws[0]) @ ws[1]) ** 2, [f32(64, 64)] * 2, f32(64, 64))
    assert (analysis.roles["weights"], analysis.roles["inputs"]) == (2 * 64 * 64 * 4, 64 * 64 * 4)


def test_returned_gradients_and_stacked_ones_are_no_activations():
    def loss(ws, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0].sum()

    roles = hloscope.analyze(jax.grad(loss), f32(8, 256, 256), f32(16, 256)).roles
    assert roles["gradients"] >= roles["weights"] == 8 * 256 * 256 * 4
    assert roles["activations"] < roles["weights"] / 4


def test_roles_of_a_sharded_step_are_one_devices():
    roles = hloscope.load(SAMPLES / "gpu8_replicated_adam").roles
    assert (roles["weights"], roles["optimizer_state"] // MIB) == (128 * MIB, 2048)
    assert roles["communication"] > 512 * MIB


def test_layers_follow_the_paths_of_the_weights_and_hold_their_state():
    analysis, _ = trained(mlp, mlp_params(), f32(ROWS, WIDTH))
    assert analysis.layers.bytes == analysis.peak_bytes
    assert names_of(analysis.layers) == ["a[0]", "a[1]", "a[2]", "a[3]"]
    state = analysis.buffers.query("role == 'optimizer_state' and size_bytes > 4 and at_peak_bytes > 0")
    assert state.layer.value_counts().tolist() == [4] * 4
    assert analysis.breakdown("layer", depth=1).bytes.sum() == analysis.peak_bytes


def test_equinox_layers_are_instances_not_classes():
    class Block(eqx.Module):
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            return x + self.down(jnp.sin(self.up(x)))

    def make():
        key = jax.random.key(0)
        return {"blocks": [Block(eqx.nn.Linear(64, 256, key=key), eqx.nn.Linear(256, 64, key=key))] * 3}

    def loss(model, x):
        for block in model["blocks"]:
            x = jax.vmap(block)(x)
        return jnp.mean(x**2)

    layers = trained(loss, eqx.filter_eval_shape(make), f32(ROWS, 64))[0].layers
    assert names_of(layers) == ["blocks[0]", "blocks[1]", "blocks[2]"]
    assert names_of(layers.children[0]) == ["down", "up"]
    assert layers.own_bytes < layers.bytes / 4


def test_linen_layers_come_from_name_scopes_also_inside_a_scan():
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            hidden = nn.Dense(512, name="up")(x)
            return nn.Dense(64, name="down")(jnp.sin(hidden)), None

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=6)
            return scanned(name="blocks")(x, None)[0]

    params = jax.eval_shape(Stack().init, jax.random.key(0), f32(ROWS, 64))
    analysis, _ = trained(lambda p, x: jnp.mean(Stack().apply(p, x) ** 2), params, f32(ROWS, 64))
    stacks = analysis.buffers.query(f"shape == 'f32[6,{ROWS},512]' and at_peak_bytes > 0")
    assert sorted(name.rpartition("/")[2] for name in stacks.op_name) == ["cos", "sin"]
    assert set(stacks.layer) == {"Stack/blocks"}


def test_a_program_of_mostly_weights_gets_its_real_options_and_is_not_called_healthy():
    text = " ".join(repr(trained(mlp, mlp_params(width=512), f32(8, 512))[0]).split())
    assert "optimizer state," in text.partition("Compiling is not to blame")[0]
    assert "a leaner optimizer" in text and "healthy" not in text


def test_people_read_the_best_remedy_first_and_programs_the_largest_finding():
    analysis = hloscope.load(SAMPLES / "gpu_two_peaks")
    sizes = [finding.bytes for finding in analysis.findings]
    best = max(analysis.findings, key=lambda finding: finding.saving_bytes)
    assert sizes == sorted(sizes, reverse=True)
    assert f"[{best.cause}]" in repr(analysis).partition("\n1. ")[2].splitlines()[0]


def test_the_command_line_shows_the_tree(cli):
    folder = SAMPLES / "gpu_cond_residuals"
    assert "ws[3]" in cli("explain", folder, "--by", "layer").out
    data = json.loads(cli("explain", folder, "--by", "layer", "--depth", "1", "--json").out)
    assert sum(row["bytes"] for row in data["breakdown"]) == data["layers"]["bytes"] == data["peak_bytes"]
    assert cli("explain", folder, "--depth", "2").status == 2
