import json

import jax
import jax.numpy as jnp
import pytest
from samples import MIB, SAMPLES

import hloscope
from hloscope.model.units import parse_size
from hloscope.runtime import trials


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("16GiB", 16 << 30),
        ("16 GB", 16 * 10**9),
        ("16g", 16 << 30),
        ("1.5e9", 1_500_000_000),
        ("20,001 MiB", 20001 * MIB),
    ],
)
def test_sizes_as_people_type_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "-1GiB", "1,5GB", "0", "nan", "16 gigs", "1e99"])
def test_other_text_is_no_size(text):
    with pytest.raises(hloscope.HloscopeError, match="not a size"):
        parse_size(text)


def test_offloading_is_shown_to_be_slower_than_recomputing(cli):
    result = cli("fit", SAMPLES / "gpu_cond_residuals", "--budget", "1g", "--json")
    data = json.loads(result.out)
    seconds = {lever["lever"]: lever["added_seconds"] for lever in data["levers"]}
    assert seconds["offload"] > 5 * data["step_seconds"] > 5 * seconds["recompute"] > 0
    assert data["step_seconds"] == pytest.approx(0.0068, rel=0.3)  # measured on an H100
    assert (result.status, data["max_batch"], [lever["lever"] for lever in data["plan"]]) == (1, None, ["recompute"])
    shown = cli("fit", SAMPLES / "gpu_cond_residuals", "--budget", "2 GB")
    assert shown.status == 0 and "2,000,000,000 bytes" in shown.out and "MEM_FRACTION=0.029" in shown.out


def test_tensorflow_has_graph_mode_and_no_offloading():
    levers = {lever.lever: lever for lever in hloscope.fit(SAMPLES / "tf2.13_fusion_fan_in", budget="64MiB").levers}
    assert levers["graph_mode"].saving_bytes == pytest.approx(80 * MIB, rel=0.05)
    weighed = hloscope.fit(SAMPLES / "tf_cond_residuals", budget="64MiB", device="A100").levers
    assert [lever.is_available for lever in weighed if lever.lever == "offload"][0] is False


def test_hopeless_or_bad_requests_get_a_message(cli):
    dump = SAMPLES / "gpu_fusion_fan_in"
    assert "arguments alone take 112 MiB" in cli("fit", dump, "--budget", "100MiB").flat
    assert "same batch size" in cli("fit", dump, dump, "--budget", "1g").err
    assert "not in the table" in cli("fit", dump, "--budget", "1g", "--device", "abacus").err


def preconditioned(up, down, x):
    """Small batches peak in the optimizer, large ones in the backward pass."""
    g_up, g_down = jax.grad(lambda up, down: jnp.mean((jnp.sin(x @ up) @ down) ** 2), (0, 1))(up, down)
    return up - g_up, down - jnp.sin(g_down @ g_down.T) @ g_down


def shapes(batch):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((64, 2048), (2048, 64), (batch, 64))]


@pytest.mark.slow
def test_largest_batch_from_dumps_and_by_compiling_agree_with_the_compiler():
    budget = hloscope.analyze(preconditioned, *shapes(20_000)).allocated_bytes
    dumps = [hloscope.analyze(preconditioned, *shapes(batch)) for batch in (200, 400)]
    assert dumps[1].allocated_bytes < 1.3 * dumps[0].allocated_bytes
    assert hloscope.fit(*dumps, budget=budget).max_batch == pytest.approx(20_000, rel=0.15)
    searched = hloscope.fit(preconditioned, *shapes(200), budget=budget)
    assert (searched.max_batch, searched.max_batch_kind, searched.batch) == (20_000, "compiled", 200)


def test_trials_compare_prediction_and_outcome():
    def step(state, scale, row):
        return {"cache": state["cache"].at[3].set(row * scale)}

    state, row = {"cache": jax.ShapeDtypeStruct((4096, 256), jnp.float32)}, jnp.ones(256)
    table = hloscope.trials(jax.jit(step, static_argnums=1), state, 2, row).set_index("trial")
    assert table.actual_bytes["donation"] == pytest.approx(table.predicted_bytes["donation"], abs=1024)
    assert table.saving_bytes["donation"] == 4 * MIB
    assert table.status["no fusion"] == "compiled"


def test_an_unknown_option_is_skipped_and_reported(monkeypatch):
    monkeypatch.setattr(trials, "_OPTIONS", [("novel", None, "xla_no_such_option", True, trials.Trial.SCHEDULER)])
    assert "does not take this option" in hloscope.trials(jnp.sin, jnp.ones(4)).status.iloc[-1]


def test_an_unknown_card_ranks_levers_as_a_known_one_and_shows_no_times(copy_of):
    folder = copy_of("gpu_cond_residuals")
    for spec in folder.glob("*.pbtxt"):
        spec.unlink()
    answer = hloscope.fit(folder, budget="1GiB")
    assert (answer.device, answer.step_seconds, [lever.lever for lever in answer.plan]) == (None, None, ["recompute"])
    assert {(lever.added_seconds, lever.cost) for lever in answer.levers if not lever.changes_results} == {
        (None, "time not estimated")
    }
