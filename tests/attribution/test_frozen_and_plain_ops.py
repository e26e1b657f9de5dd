import jax
import jax.numpy as jnp
import pytest

import hloscope
from hloscope.frameworks.tensorflow import TensorFlow


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def test_frozen_weights_are_known_by_their_tree_and_a_changing_buffer_is_not():
    def step(state, pair):
        adapters, base, seen = state

        def loss(adapters):
            h = pair[0] + seen[:128]
            for (down, up), w in zip(adapters, base, strict=True):
                h = jnp.tanh(h @ w + h @ down @ up)
            return jnp.mean((h - pair[1]) ** 2)

        return jax.tree.map(jnp.subtract, adapters, jax.grad(loss)(adapters)), base, seen.at[:128].set(pair[0])

    state = ([(f32(64, 4), f32(4, 64))] * 2, [f32(64, 64)] * 2, f32(1024, 64))
    live = hloscope.analyze(step, state, (f32(128, 64),) * 2).live_at_peak
    roles = {buffer.op_name: buffer.role for buffer in live if buffer.kind == "argument"}
    assert (roles["state[1][0]"], roles["state[1][1]"]) == ("weights", "weights")
    assert {roles["state[2]"], roles["pair[0]"], roles["pair[1]"]} == {"inputs"}


@pytest.mark.parametrize(
    ("op_name", "layers"),
    [
        ("einsum/Einsum", ()),
        ("Tensordot/MatMul", ()),
        ("dropout/random_uniform/RandomUniform", ()),
        ("softmax_cross_entropy_with_logits/Reshape", ()),
        ("head/l2_normalize/Rsqrt", ("head",)),
        ("gradient_tape/head/matmul_1/MatMul", ("head",)),
        ("GPT/block/dropout/Mul", ("GPT", "block", "dropout")),
        ("net/norm/moments/mean", ("net", "norm")),
    ],
)
def test_tensorflows_composite_ops_are_no_layers(op_name, layers):
    assert TensorFlow().layers(op_name) == layers
