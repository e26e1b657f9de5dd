"""The code that `shrink` prints is pasted into the source text, and must then do what the edit does."""

import ast
import re
import textwrap

import jax
import pytest
from shrinkable import assert_close, needs_shrink

import hloscope

pytestmark = [pytest.mark.slow, needs_shrink]

OPENING = """\
import jax.numpy as jnp
from jax import grad, lax, random, tree, vmap
from shrinkable import normal

def block(x, w):
    return x + jnp.sin((x - x.mean(0)) @ w) @ w.T  # the mean over the batch rules out microbatches

x, ws = normal(512, 8), [normal(8, 128, seed=seed) for seed in range(6)]
"""
LINEN = """
import flax.linen as nn

class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        h = nn.Dense(8)(jnp.sin(nn.Dense(128)(x - x.mean(0))))
        return x + nn.Dropout(0.5, deterministic=not train)(h)

class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        for at in range(6):
            x = CALL
        return jnp.mean(x**2)

step = grad(lambda params, x, key: Model().apply(params, x, rngs=dict(dropout=key)))
args = Model().init(random.key(0), x), x, random.key(1)
"""
LAYERS = """
import jax

def loss(ws, x):
    for at, w in enumerate(ws):
        x = CALL
    return jnp.mean(x**2)

step, args = grad(loss), (ws, x)
"""
# Each program has a part of the line that its recipe must add.
PROGRAMS = {
    "layers": (LAYERS.replace("CALL", "block(x, w)"), "x = jax.checkpoint(block)(x, w)"),
    "a static argument": (
        LAYERS.replace("CALL", "layer(\n            x, w, at\n        )")
        + "def layer(x, w, at):\n    return x + jnp.sin((x - x.mean(0)) @ w) @ w.T if at >= 0 else x",
        "jax.checkpoint(lambda: layer(",
    ),
    "a function that JAX would trace only once": (
        LAYERS.replace("CALL", "layer(x)").replace(
            "    for at", "    layer = lambda x: x + jnp.sin((x - x.mean(0)) @ w) @ w.T\n    for at"
        ),
        "jax.checkpoint(lambda: layer(x))()",
    ),
    "scan, in a file without the name jax": (
        """
        def loss(ws, x):
            def trip(x, w):
                return block(x, w), None
            return jnp.mean(lax.scan(trip, x, ws)[0] ** 2)

        step, args = grad(loss), (jnp.stack(ws * 2), x)
        """,
        "lax.scan(jax.checkpoint(trip), x, ws)",
    ),
    "fori_loop": (
        """
        def loss(w, x):
            return jnp.mean(lax.fori_loop(0, 12, lambda _, x: block(x, w) / 2, x) ** 2)

        step, args = grad(loss), (ws[0], x)
        """,
        "12, jax.checkpoint(lambda _, x:",
    ),
    "cond and switch": (
        LAYERS.replace("CALL", "lax.cond(w[0, 0] > 0, block, lambda x, w: x, x, w)\n        x = SWITCH")
        .replace("SWITCH", "lax.switch(w.argmax() % 2, branches, x, w)")
        .replace("(ws, x)\n", "(ws[:2], x)\nbranches = [block, lambda x, w: -x]\n"),
        "jax.checkpoint(block), lambda x, w: x,",
    ),
    "vmap over a size that does not divide": (
        """
        def nearest(row, table):
            return jnp.sort(jnp.abs(table - row).sum(1))[1]

        def step(x):
            return vmap(nearest, in_axes=(0, None))(x, x)

        args = (x[:509],)
        """,
        "lax.map(lambda row: nearest(row, x), x, batch_size=",
    ),
    "vmap under grad": (
        """
        def loss(w, x, y):
            def one(x, y):
                return jnp.sum(jnp.sin(jnp.sin(jnp.outer(x, y) @ w) @ w.T))
            return vmap(one)(x, y).mean()

        step, args = grad(loss), (ws[0], x, x[::-1])
        """,
        "lax.map(jax.checkpoint(lambda row: one(row[0], row[1])), (x, y), batch_size=",
    ),
    "linen": (LINEN.replace("CALL", "Block()(x, train=True)"), "nn.remat(lambda self: Block()(x, train=True))(self)"),
    "linen with names": (LINEN.replace("CALL", 'Block(name=f"b{at}")(x)'), 'nn.remat(Block)(name=f"b{at}")(x)'),
    "nnx": (
        """
        from flax import nnx

        class Block(nnx.Module):
            def __init__(self, w):
                self.w = nnx.Param(w)
            def __call__(self, x):
                return block(x, self.w[...])

        def loss(state, x):
            for layer in nnx.merge(graph, state):
                x = layer(x)
            return jnp.mean(x**2)

        graph, state = nnx.split([Block(w) for w in ws])
        step, args = grad(loss), (state, x)
        """,
        "nnx.remat(",
    ),
    "equinox": (
        """
        import equinox as eqx

        class Block(eqx.Module):
            w: jnp.ndarray
            def __call__(self, x):
                return x + jnp.sin((x - x.mean(0)) @ self.w) @ self.w.T

        def loss(layers, x):
            for layer in layers:
                x = layer(x)
            return jnp.mean(x**2)

        step, args = grad(loss), ([Block(w) for w in ws], x)
        """,
        "checkpoint(layer)(x)",
    ),
}


def loaded(path, text):
    path.write_text(text)
    scope = {}
    exec(compile(text, str(path), "exec"), scope)
    return scope["step"], scope["args"]


def patched(text, code):
    """Gives the text with the diff applied, and the options for its jit."""
    lines = text.split("\n")
    hunks = re.findall(r"^# \w+\.py:(\d+)\n((?:- .*\n)+)((?:\+ .*\n)+)", code, re.M)
    for number, old, new in reversed(hunks):
        old, new = ([line[2:] for line in part.splitlines()] for part in (old, new))
        first = int(number) - 1
        indent = lines[first].removesuffix(old[0])
        assert lines[first : first + len(old)] == [indent + line for line in old]
        lines[first : first + len(old)] = [indent + line for line in new]
    imports = re.findall(r"among the imports\n\+ (.*)", code)
    options = re.findall(r"^compiler_options=(.*)", code, re.M)
    return "\n".join([*imports, *lines]), ast.literal_eval(options[-1]) if options else {}


def shrunk_by(share, step, args):
    plain = jax.jit(step).lower(*args).compile()
    return plain, hloscope.shrink(step, *args, budget=int(share * size_of(plain)))


def size_of(compiled):
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_recipe_keeps_the_results_and_saves_what_is_shown(tmp_path, name):
    body, added = PROGRAMS[name]
    text = OPENING + textwrap.dedent(body)
    step, args = loaded(tmp_path / "train.py", text)
    plain, shrunk = shrunk_by(0.45, step, args)
    written = [edit for edit in shrunk.edits if edit.has_recipe]
    code = "\n".join(edit.code for edit in written)
    assert added in code and "To write it yourself" in str(shrunk), str(shrunk)
    assert "To write it yourself" in shrunk.report() and "To write it yourself" not in shrunk.report(source=False)

    new_text, options = patched(text, code)
    new_step, new_args = loaded(tmp_path / "edited.py", new_text)
    compiled = jax.jit(new_step, compiler_options=options).lower(*new_args).compile()
    assert_close(tree_of(compiled(*new_args)), tree_of(plain(*args)))
    assert size_of(plain) - size_of(compiled) == pytest.approx(sum(edit.saving_bytes for edit in written), rel=0.25)
    assert size_of(jax.jit(lambda *args: step(*args)).lower(*args).compile()) == size_of(plain)  # no trial is left


def tree_of(result):
    """A class that is defined twice gives two types of tree, so the leaves are compared by their paths."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(result)}


@pytest.mark.parametrize(
    "line",
    [
        "jnp.arctan(x @ x.T).sum(1)",
        "vmap(lambda row: jnp.sort(x @ row)[1], in_axes=1)(x.T)",
        "vmap(lambda row: jnp.sort(x @ row)[lax.axis_index('rows')], axis_name='rows')(x)",
    ],
)
def test_an_edit_without_short_code_shows_how_to_keep_the_plan(tmp_path, monkeypatch, line):
    step, args = loaded(tmp_path / "train.py", f"{OPENING}def step(x):\n    return {line}\nargs = (x,)")
    _, shrunk = shrunk_by(0.45, step, args)
    assert "No short code" in str(shrunk) and "To write it yourself" not in str(shrunk) + shrunk._repr_html_()
    monkeypatch.chdir(tmp_path)
    exec(shrunk.edits[0].code, {"shrunk": shrunk})
    assert hloscope.shrink(step, *args, plan="plan.json").after.allocated_bytes == shrunk.after.allocated_bytes
