"""The eager estimate on library models, and what a verdict says about its error."""

import dataclasses

import pytest
from samples import SAMPLES

import hloscope
from hloscope.eager.verdict import is_within_error
from hloscope.model.eager import Eager
from hloscope.model.units import MIB
from hloscope.render import verdicts

# The allocator's peak on an H200 with JAX 0.11.2, from benchmarks/eager/gpu_models.py.
MEASURED = {"gpu_eager_attention": 2_334_392_064, "gpu_eager_momentum": 2_066_974_720}


@pytest.mark.parametrize("name", MEASURED)
def test_library_models_are_near_their_measured_peaks(name):
    assert hloscope.load(SAMPLES / name).eager.peak_bytes == pytest.approx(MEASURED[name], rel=0.1)


def estimate(tmp_path, function, *shapes):
    jax = pytest.importorskip("jax")
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    (tmp_path / "module_0000.jit_f.before_optimizations.txt").write_text(lowered.as_text("hlo", debug_info=True))
    return hloscope.load(tmp_path).eager.peak_bytes


def test_a_buffer_that_a_loop_fills_by_hand_is_copied_on_every_trip(tmp_path):
    jax = pytest.importorskip("jax")

    def write(i, state):
        return state[0], jax.lax.dynamic_update_index_in_dim(state[1], state[0], i, 0)

    def fill(row):
        return jax.lax.fori_loop(0, 64, write, (row, jax.numpy.zeros((64, *row.shape))))[1]

    assert estimate(tmp_path, fill, (MIB // 4,)) == pytest.approx(3 * 64 * MIB, rel=0.05)


@pytest.mark.parametrize(("activation", "rows_per_trip"), [("sin", 1), ("relu", 1.25)])
def test_a_scan_keeps_each_trips_residuals_once(tmp_path, activation, rows_per_trip):
    """`sin` keeps a cosine. `relu` keeps a mask of booleans, and zeros that the module does not show."""
    jax = pytest.importorskip("jax")
    function = jax.nn.relu if activation == "relu" else jax.numpy.sin
    gradient = jax.grad(lambda x: jax.lax.scan(lambda h, _: (function(h), None), x, length=200)[0].sum())
    assert estimate(tmp_path, gradient, (MIB // 4,)) == pytest.approx(200 * rows_per_trip * MIB, rel=0.05)


@pytest.mark.parametrize(("allocated_mib", "doubtful"), [(110, False), (115, True), (220, True), (230, False)])
def test_a_verdict_near_the_threshold_is_in_doubt_unless_measured(allocated_mib, doubtful):
    assert is_within_error(allocated_mib * MIB, Eager("estimated", 100 * MIB, 100 * MIB)) is doubtful
    assert not is_within_error(allocated_mib * MIB, Eager("measured", 100 * MIB, 100 * MIB))


def explanation_of(name):
    return hloscope.load(SAMPLES / name)._explanation


@pytest.mark.parametrize(("eager_mib", "doubtful"), [(304, False), (500, True), (700, True), (900, False)])
def test_the_doubt_is_said(eager_mib, doubtful):
    explanation = explanation_of("gpu_fusion_fan_in")  # 912 MiB
    run = dataclasses.replace(explanation.eager.cheapest, live_bytes=[eager_mib * MIB])
    side = dataclasses.replace(explanation.eager, cheapest=run, heaviest=run)
    line = verdicts.eager_line(dataclasses.replace(explanation, eager=side))
    assert ("within the estimate's error" in line) is doubtful


@pytest.mark.parametrize(("graph_mib", "said"), [(300, True), (800, False), (None, False)])
def test_graph_mode_is_named_only_where_it_needs_far_less(graph_mib, said):
    explanation = explanation_of("gpu_fusion_fan_in")  # 912 MiB
    measured = dataclasses.replace(explanation, graph_mode_bytes=graph_mib and graph_mib * MIB)
    assert ("Graph mode needs only" in verdicts.headline(measured)) is said


@pytest.mark.parametrize(("share", "is_cleared"), [(0.3, False), (0.9, True)])
def test_compiling_is_not_cleared_where_graph_mode_is_the_remedy(share, is_cleared):
    explanation = explanation_of("gpu_healthy")
    measured = dataclasses.replace(explanation, graph_mode_bytes=int(share * explanation.allocated_bytes))
    assert measured.verdict == "not_inflated"
    assert ("not to blame" in verdicts.eager_line(measured)) is is_cleared
    assert ("leaving out jit_compile" in verdicts.headline(measured)) is not is_cleared


@pytest.mark.parametrize("name", ["jax0.4_scan_residuals", "tpu_scan_residuals"])
def test_a_scans_residuals_count_once_however_jax_names_its_loop(name):
    """Older versions mark only the loop's body as forward or backward, or nothing. A GPU measured 3,396 MiB."""
    assert hloscope.load(SAMPLES / name).eager.peak_bytes == pytest.approx(3396 * MIB, rel=0.1)
