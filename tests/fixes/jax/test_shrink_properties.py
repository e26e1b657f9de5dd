"""Every rewrite and rung is forced on random steps, alone and composed, and changes no result and no effect.

For many more programs, set HLOSCOPE_SEEDS to their number, or to a range such as 100:200.
"""

import functools
import os
import random
from collections import Counter

import jax
import jax.numpy as jnp
from jaxpr_in_numpy import evaluated
from random_steps import random_step
from shrinkable import REWRITES, assert_close, forced, needs_shrink, normal

from hloscope import HloscopeError

pytestmark = needs_shrink
# Small programs, among which every rewrite finds something to change.
SEEDS = range(*map(int, os.environ["HLOSCOPE_SEEDS"].split(":"))) if "HLOSCOPE_SEEDS" in os.environ else (1, 8, 29)
LEAST_SHARE = 0.2
"""Of the programs, that each rewrite must change. Otherwise the test would hold nothing."""


def observed(function, args, log):
    """The results, the ordered effects in their order, and all effects."""
    log.clear()
    return evaluated(function, *args), [number for is_ordered, number in log if is_ordered], sorted(log)


def is_chaotic(step, args, results, log):
    """In a few programs, a change in the last bit of the weights changes the results by a hundredth."""
    nudged = observed(step, ([w * (1 + 2e-7) for w in args[0]], *args[1:]), log)[0]
    pairs = zip(jax.tree.leaves(nudged), jax.tree.leaves(results), strict=True)
    return any(abs(one - other).max() > 1e-2 * max(abs(other).max(), 1e-2) for one, other in pairs)


def plans(seed):
    rng, names = random.Random(seed), list(REWRITES)
    yield from ([(name, (seed + at) % 3)] for at, name in enumerate(names))
    yield [("chunks", rng.randrange(1, 10**6))]
    yield [(name, rng.randrange(99)) for name in rng.sample(names, len(names))]


def test_no_rewrite_changes_a_random_step():
    changed = Counter()
    for seed in SEEDS:
        log, applied = [], []
        step, args = random_step(seed, log)
        step = jax.jit(step)  # so that it is traced once
        wanted = observed(step, args, log)
        for plan in plans(seed):
            found = observed(forced(step, *plan, applied=applied), args, log)
            assert found[1:] == wanted[1:], (seed, plan)
            try:
                assert_close(found[0], wanted[0], tolerance=1e-3, note=f"seed {seed}, {plan}")
            except AssertionError:
                if not is_chaotic(step, args, wanted[0], log):
                    raise
        changed.update({name for name, _ in applied})
    assert [name for name in REWRITES if changed[name] < LEAST_SHARE * len(SEEDS)] == []


def test_no_rewrite_changes_the_gradient_of_a_random_loss():
    """Here the user differentiates what `shrink` gave, and each effect must still happen as often as before."""
    changed = 0
    for seed in SEEDS:
        log, applied = [], []
        loss, args = random_step(seed, log, ending=lambda loss, ws, x: loss(ws, x))
        loss, plan = jax.jit(loss), [("chunks", seed % 2), ("fences", 0)]
        wanted = observed(jax.grad(loss, (0, 1)), args, log)
        edited = jax.jit(forced(loss, *plan, applied=applied))
        try:
            found = observed(jax.grad(edited, (0, 1)), args, log)
        except HloscopeError:  # it has refs or an io_callback
            found = observed(jax.grad(edited.__wrapped__, (0, 1)), args, log)
        assert found[1:] == wanted[1:], seed
        assert_close(found[0], wanted[0], tolerance=1e-3, note=f"seed {seed}")
        changed += bool(applied)
    assert changed > len(SEEDS) / 2


def test_a_segment_may_have_the_backward_pass_of_another_gradient_in_its_middle():
    def loss(ws, x):
        return functools.reduce(lambda h, w: jnp.sin(jnp.tanh(h @ w)), ws, x).mean()

    step = jax.jit(lambda ws, x: [jax.grad(loss)(ws, x[:rows]) for rows in (2, 64)])
    args = list(normal(6, 8, 8)), normal(64, 8)
    for variant in (0, 1):
        applied = []
        assert_close(evaluated(forced(step, ("segments", variant), applied=applied), *args), step(*args))
        assert applied


def test_a_rewrite_is_the_same_each_time():
    """The function that the user calls is traced after the one whose size was compiled."""
    step, args = random_step(SEEDS[0], [])
    step, plan = jax.jit(step), [(name, 1) for name in REWRITES]
    assert len({str(jax.make_jaxpr(forced(step, *plan))(*args)) for _ in range(2)}) == 1
