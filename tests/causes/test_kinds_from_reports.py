"""Kinds of program from public reports, each with a near miss, and what is said when no remedy saves much."""

import functools
import runpy

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from samples import SAMPLES
from test_block_remedies import analyze, f32

import hloscope
from hloscope.analysis import outlook
from hloscope.causes import diagnose
from hloscope.frameworks.loop_names import CHUNK_LOOP


def causes(analysis):
    return [finding.cause for finding in analysis.findings]


@pytest.mark.parametrize("is_switch", [True, False])
def test_a_switch_between_library_functions_is_found_under_vmap(is_switch):
    def step(xs, routes, w):
        def one(x, route):
            branches = [jnp.sort, functools.partial(jnp.matmul, w), jnp.fft.fftshift]
            return lax.switch(route, branches, x) if is_switch else jnp.where(route > 0, jnp.sort(x), w @ x)

        return jax.vmap(one)(xs, routes)

    analysis = analyze(step, f32(64, 128, 128), jax.ShapeDtypeStruct((64,), "int32"), f32(128, 128))
    assert ("cond_as_select" in causes(analysis)) == is_switch


def test_a_history_is_found_along_any_axis():
    def step(w, x):
        def trip(t, state):
            x, kept = state
            return jnp.tanh(x @ w), kept.at[:, t].set(x)

        return lax.fori_loop(0, 256, trip, (x, jnp.zeros((4, 256, 256))))

    (finding,) = analyze(step, f32(256, 256), f32(4, 256)).findings
    assert finding.cause == "stacked_output" and "its 256 trips" in finding.summary


@pytest.mark.parametrize("is_summed", [True, False])
def test_a_map_is_reported_only_if_its_results_are_summed(is_summed):
    def step(rows):
        spectra = lax.map(lambda row: jnp.sort(jnp.tile(row, 64)), rows)
        return spectra.sum(0) if is_summed else spectra

    def fixed(rows):
        return lax.scan(lambda total, row: (total + jnp.sort(jnp.tile(row, 64)), None), jnp.zeros(64 * 256), rows)[0]

    before = analyze(step, f32(64, 256))
    assert ("stacked_output" in causes(before)) == is_summed
    if is_summed:
        saved_bytes = before.peak_bytes - analyze(fixed, f32(64, 256)).peak_bytes
        assert before.findings[0].saving_bytes == pytest.approx(saved_bytes, rel=0.25)


@pytest.mark.parametrize("eager_holds_more", [True, False])
def test_a_fusion_is_not_blamed_where_eager_mode_needs_more(eager_holds_more):
    def step(x, ws):
        # XLA never stores this value, but eager mode holds it to the end.
        wide = jnp.sin(x[:, :, None] * jnp.arange(32.0)) if eager_holds_more else x[:, :, None]
        return sum(jnp.tanh(x @ w + wide[0, 0, 0]) for w in ws), wide[1, 1, 0]

    assert ("fusion_fan_in" in causes(analyze(step, f32(4096, 64), [f32(64, 64)] * 8))) != eager_holds_more


@pytest.mark.parametrize("scope", [CHUNK_LOOP, "mine"])
def test_a_loop_that_shrink_added_is_no_problem_and_no_layer(scope):
    def step(w, x):
        with jax.named_scope(scope):
            return lax.scan(lambda h, _: (jnp.tanh(h @ w), h), x, None, length=600)

    analysis = analyze(step, f32(32, 32), f32(8, 32))
    found, is_own = set(causes(analysis)) & {"stacked_output", "sequential_loop"}, scope != CHUNK_LOOP
    assert len(found) == (2 if is_own else 0)
    assert (scope in set(analysis.buffers.layer)) == is_own


def test_the_users_loop_inside_an_added_one_is_still_reported():
    def step(w, xs):
        with jax.named_scope(CHUNK_LOOP):
            return lax.map(lambda x: lax.fori_loop(0, 600, lambda _, h: jnp.tanh(h @ w), x), xs)

    assert "sequential_loop" in causes(analyze(step, f32(32, 32), f32(4, 8, 32)))


@pytest.mark.parametrize("is_installed", [True, False])
def test_an_installed_models_own_line_follows_the_users(tmp_path, is_installed):
    library = tmp_path / "site-packages" / ("zoo" if is_installed else "flax") / "model.py"
    library.parent.mkdir(parents=True)
    library.write_text("def net(ws, x):\n    for w in ws:\n        x = tanh(x @ w)\n    return x.sum()\n")
    net = runpy.run_path(str(library), {"tanh": jnp.tanh})["net"]
    finding = analyze(lambda ws, x: jax.grad(net)(ws, x), [f32(64, 64)] * 8, f32(4096, 64)).findings[0]
    assert finding.sources[0].file == __file__
    assert ((str(library), 3) in finding.sources[:2]) == is_installed


def test_temporaries_without_a_cause_are_called_unexplained(monkeypatch):
    monkeypatch.setattr(diagnose, "CAUSES", {})
    text = " ".join(str(analyze(lambda x: jnp.sort(x[:, None] * x)[:, 0], f32(1024))).split())
    assert "4.0 MiB of temporaries at the peak have no known cause" in text
    assert "The largest is made at test_kinds_from_reports.py" in text and "hloscope.shrink(" not in text


def test_only_a_program_that_is_mostly_arguments_is_told_that_nothing_would_help():
    assert "Arguments, results and constants are" in str(hloscope.load(SAMPLES / "gpu_captured_constant"))
    assert "would save much" not in str(hloscope.load(SAMPLES / "gpu_two_peaks"))


def test_remedies_that_save_only_together_say_so_and_point_to_shrink(monkeypatch):
    monkeypatch.setattr(outlook, "_MUCH", 0.6)

    def step(x, y):
        both = lax.optimization_barrier((jnp.sort(x[:, None] * x), jnp.sort(y[:, None] * y)))
        return [each[:, 0] for each in both]

    text = " ".join(str(analyze(step, f32(1024), f32(1000))).split())
    assert "Each remedy alone saves little, but together" in text and "hloscope.shrink(" in text
