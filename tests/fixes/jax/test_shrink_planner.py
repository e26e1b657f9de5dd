"""The planner's choices on tables of forecasts, and the forecast's time."""

import jax
import jax.numpy as jnp
import pytest
from samples import SAMPLES
from shrinkable import needs_shrink

import hloscope

pytestmark = needs_shrink


def chosen(forecasts, first_level, target_bytes, **more):
    """`forecasts` gives bytes and seconds for a level of microbatches and one of recomputation, where 0 is none."""
    from hloscope.fixes.jax.planning.forecast import Forecast
    from hloscope.fixes.jax.planning.planner import Draft, Goal, Planner
    from hloscope.fixes.jax.rewrite import Option, Stage

    wide = Option(Stage.WIDE_CHUNKS, "parts", max(level for level, _ in forecasts), first_level, None)
    local = Option(Stage.BLOCKS, "blocks", 1, 1, None)

    class Tabled(Planner):
        def __init__(self):
            self._plain_seconds = forecasts[0, 0][1]

        def draft(self, levels):
            key = levels.get(wide, 0), levels.get(local, 0)
            size_bytes, seconds = forecasts[key]
            return Draft(levels, key, Forecast([(seconds, size_bytes)], [], []))

        def _moves(self, draft, ratio, goal):
            for option in (wide, local):
                level = draft.levels[option] + 1 if option in draft.levels else option.first_level
                if level <= option.levels:
                    yield option, level

    return Tabled().choose(Goal(target_bytes, 0, None, {}, **more))[0].edits


def table(seconds_for_a_part, recomputed_share):
    return {
        (level, again): (1600 >> level + 2 * again, 1 + recomputed_share * again + seconds_for_a_part * (2**level - 1))
        for level in range(5)
        for again in (0, 1)
    }


def test_dear_parts_are_traded_for_recomputation():
    assert chosen(table(0.03, 0.2), first_level=4, target_bytes=100) == (2, 1)


def test_after_its_time_the_planner_gives_a_plan_as_it_stands():
    forecasts = table(0.03, 0.2)
    assert chosen(forecasts, first_level=1, target_bytes=100) == (2, 1)
    assert chosen(forecasts, first_level=1, target_bytes=100, until=0) == (0, 1)


def test_cheap_parts_are_kept():
    assert chosen(table(0.001, 0.2), first_level=4, target_bytes=100) == (4, 0)


def test_a_move_that_meets_the_target_is_not_lost_to_a_cheaper_one_that_leads_nowhere():
    forecasts = {(0, 0): (1600, 1), (0, 1): (100, 2), (1, 0): (400, 1.01), (1, 1): (400, 2)}
    assert chosen(forecasts, first_level=1, target_bytes=200) == (0, 1)


def test_the_forecast_counts_each_fused_op_as_the_compiled_estimate_does():
    import jax

    from hloscope.fixes.jax.planning.forecast import Forecaster
    from hloscope.fixes.jax.replay import rewriting
    from hloscope.memory.time_model import TimeModel
    from hloscope.model.devices import device_named

    def step(x):
        for shift in range(2, 42):
            x = abs(x - shift)
        return x

    blocks, x = [], jax.ShapeDtypeStruct((1 << 22,), "float32")
    jax.eval_shape(rewriting(step, lambda block: blocks.append(block) or block), x)
    on_a_gpu = hloscope.load(SAMPLES / "gpu_cond_residuals")._explanation
    forecaster = Forecaster(blocks[0], on_a_gpu, 1)
    compiled = TimeModel(hloscope.analyze(step, x)._explanation.timeline, device_named("h100"))
    assert forecaster(blocks[0]).seconds == pytest.approx(compiled.total_seconds, rel=0.1)


@pytest.mark.slow
def test_a_loop_gets_more_chunks_if_xla_stores_what_the_forecast_took_for_fused():
    def loss(scales, x, z):
        def kernel(a, b):
            return jnp.exp(-jnp.square((a[:, None] - b[None]) / scales).sum(-1) / 16)

        factor = jnp.linalg.cholesky(kernel(z, z) + jnp.eye(len(z)))
        solved = jax.scipy.linalg.solve_triangular(factor, kernel(z, x), lower=True)
        return jnp.linalg.slogdet(solved @ solved.T + jnp.eye(len(z)))[1] + jnp.square(solved @ x[:, 0]).sum()

    step, args = jax.value_and_grad(loss, (0, 2)), (jnp.ones(8), jnp.ones((8192, 8)), jnp.ones((128, 8)))
    assert hloscope.shrink(step, *args, budget="26MiB").fits
