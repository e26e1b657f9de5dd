"""A small loss that `shrink` always improves, and ways to force its rewrites on any function."""

import importlib
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy
import pytest

import hloscope

needs_shrink = pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="shrink needs JAX 0.10")


def normal(*shape, seed=0):
    return jnp.asarray(numpy.random.default_rng(seed).standard_normal(shape, "float32") / 3)


def kernel_loss(w, x):
    """Its matrix of all pairs of rows dwarfs everything else, and no version fuses it away."""
    h = x @ w
    return jnp.arctan(h @ x.T).sum(1).mean()


def shrunk_once(function, *args, **kwargs):
    """Stops at the first edit that helps, which spares compilations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hloscope.fixes.search._MOST_COMPILATIONS", 2)
        shrunk = hloscope.shrink(function, *args, **kwargs)
    assert shrunk.edits, str(shrunk)
    assert shrunk.after.allocated_bytes < shrunk.before.allocated_bytes
    return shrunk


def assert_close(found, wanted, tolerance=1e-4, note=""):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        scale = numpy.abs(numpy.asarray(other, "float64")).max(initial=1e-2)
        numpy.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=note)


REWRITES = ("branches", "scans", "chunks", "segments", "fences")
"""Compiler options are left out, since they change no trace."""


def forced(function, *steps, applied=None):
    """`steps` are pairs of a rewrite's name and a number that varies it. Those that apply are added to `applied`."""
    from hloscope.fixes.jax.catalog import with_edits
    from hloscope.fixes.jax.replay import rewriting

    def rewrite(block):
        for name, variant in steps:
            for edits in _chunk_edits(block, variant) if name == "chunks" else _proposed_edits(block, name, variant):
                if made := edits(block):
                    block = with_edits(block, made)
                    if applied is not None:
                        applied.append((name, variant))
        return block

    return rewriting(function, rewrite)


def _proposed_edits(block, name, variant):
    from hloscope.fixes.jax.rewrite import Situation

    compiled = SimpleNamespace(
        timeline=SimpleNamespace(allocated_bytes=1), findings=[SimpleNamespace(cause="fusion_fan_in")]
    )
    module = importlib.import_module(f"hloscope.fixes.jax.rewrites.{name}")
    if name == "fused_attention":  # it is proposed only for a GPU
        return [module.edits_for]
    rewrite = module.REWRITE

    def edits(block):
        for option in rewrite.propose(Situation(lambda stage: block, SimpleNamespace(peak_bytes=0), 1, compiled, 1)):
            return option.edits(
                block, max(option.levels * (8 - (variant - 1) % 8) // 8, 1) if variant else -(-option.levels // 2)
            )
        return ()

    return [edits] * (2 if name == "scans" and variant else 1)  # the second time, a scan gets two levels


def _chunk_edits(block, variant):
    """Variant 0 takes the first axis of the largest value. Any other seeds the choice of two edits of any kind."""
    from hloscope.fixes.jax.ir.labels import site_of
    from hloscope.fixes.jax.parts.regions import region_around
    from hloscope.fixes.plan import PlannedEdit

    rng = random.Random(variant)

    def edits(program):
        made = [(each, op, value) for each in program.everywhere() for op in each.ops for value in op.outputs]
        made.sort(key=lambda entry: -entry[2].size * (rng.random() ** 3 if variant else 1))
        reach, chunks, devices = (rng.choice(each) if variant else each[0] for each in ([12, 4096], [16, 2, 3], [1, 2]))
        for each, op, value in made[:20]:
            axes = range(len(value.shape))
            for axis in rng.sample(axes, len(axes)) if variant else axes:
                region = region_around(each, value, axis, reach, devices)
                if region and region.pass_count <= 4 and (variant or value not in region.whole):
                    where = {
                        "result": op.outputs.index(value),
                        "axis": axis,
                        "reach": reach,
                        "is_one_pass": variant % 5 == 4,
                        "devices": devices,
                    }
                    return (PlannedEdit("chunk", site_of(op), {**where, "chunks": chunks}),)
        return ()

    return [edits] * (2 if variant else 1)
