"""The table of devices, the names of targets, and a dump's own spec."""

import re
from dataclasses import replace

import pytest
from samples import SAMPLES

import hloscope
from hloscope.analysis.fit import fit_one
from hloscope.memory.time_model import TimeModel, product_seconds
from hloscope.model.devices import DEVICES, device_named, find_device
from hloscope.parse.target import gpu_spec_fields, parse_device
from hloscope.render.terminal.explanation import as_text
from hloscope.render.terminal.fit import fit_parts
from hloscope.runtime.targets.names import target_named

DUMP = SAMPLES / "gpu_cond_residuals"
UNLISTED = """gpu_device_info {
  core_count: 100 memory_bandwidth: 2000000000000 device_memory_size: 10737418240 pcie_bandwidth: 32000000000
  cuda_compute_capability { major: 8 minor: 6 }
  scalar_unit_description { rate_infos { key: 11 value { clock_rate_ghz: 2 units_per_core: 128 ops_per_clock: 1 } } }
  matrix_unit_description {
    rate_infos { key: 10 value { clock_rate_ghz: 2 units_per_core: 4 ops_per_clock: 250 } }
    rate_infos { key: 11 value { clock_rate_ghz: 2 units_per_core: 4 ops_per_clock: 125 } }
  }
  name: "NVIDIA Z1"
}
runtime_version { major: 13 }
"""


@pytest.fixture(autouse=True)
def three_quarters(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)


@pytest.fixture(scope="module")
def explanation():
    return hloscope.load(DUMP)._explanation


def test_each_card_is_found_by_the_name_that_its_driver_gives():
    cards = [device for device in DEVICES if device.is_gpu]
    assert [find_device(card.chip.description) for card in cards] == cards
    assert device_named("a100-40gb") is device_named("A100")
    assert device_named("TPU7x").name == "tpu-7x" and find_device("NVIDIA RTX 6000 Ada Generation") is None


@pytest.mark.parametrize(
    ("name", "device", "count", "has_count"),
    [
        ("H100", "h100", 1, False),
        ("h100-pciex8", "h100-pcie", 8, True),
        ("rtx-4090", "rtx-4090", 1, False),
        ("rtx-pro-6000x2", "rtx-pro-6000", 2, True),
        ("gb200x4", "gb200", 4, True),
    ],
)
def test_a_name_is_a_device_and_a_count(name, device, count, has_count):
    target = target_named(name)
    assert (target.name, target.device.name, target.count, target.has_count) == (name, device, count, has_count)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H100 NVL",
        "NVIDIA H200 NVL",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA A100-SXM4-40GB MIG 3g.20gb",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GH200 144G HBM3e",
        "GRID T4-4Q",
    ],
)
def test_a_variant_is_not_the_card_whose_name_it_contains(name):
    assert find_device(name) is None
    assert parse_device(UNLISTED.replace("NVIDIA Z1", name)).name == name


def test_a_slice_under_its_cards_name_keeps_its_own_memory(tmp_path):
    path = tmp_path / "gpu_target_config.pbtxt"
    path.write_text(UNLISTED.replace("Z1", "H100 80GB HBM3"))
    assert target_named(path).device.memory_bytes == 10 << 30


def test_tpu_slices():
    names = ["tpu-v5e-8", "tpu-v6e", "tpu-v4-4", "tpu-v5px16"]
    assert [target_named(name).spec for name in names] == ["v5e:2x4", "v6e:1x1", "v4:2x2x1", "v5p:2x2x4"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("h10ox8", "Did you mean h100?"), ("cpu", "Use one of"), ("h100x0", "from 1 to"), ("tpu-v5e-3", "power of two")],
)
def test_bad_names_get_a_message(name, message):
    with pytest.raises(hloscope.HloscopeError, match=re.escape(message)):
        target_named(name)


def test_the_pool_is_that_of_a_real_run(monkeypatch):
    h100, h200 = target_named("h100"), target_named("h200")
    assert (h100.pool_bytes, h200.pool_bytes) == (63763906560, 112583507968)  # read on real cards
    assert gpu_spec_fields(h200.spec)["device_memory_size"] * 80 // 100 == h200.pool_bytes
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".375")
    assert target_named("h200").pool_bytes == pytest.approx(h200.pool_bytes / 2, rel=1e-4)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "90%")
    with pytest.raises(hloscope.HloscopeError, match="must be a share"):
        target_named("h200")


def test_a_spec_file_is_a_target(tmp_path):
    path = tmp_path / "gpu_target_config.pbtxt"
    path.write_text(UNLISTED)
    target = target_named(path)
    assert (target.pool_bytes, target.device) == (7680 << 20, None)
    assert "major: 8 minor: 6" in target.spec and "core_count: 100" in target.spec and "rate_infos" not in target.spec
    path.write_text("HloModule m")
    with pytest.raises(hloscope.HloscopeError, match="does not describe"):
        target_named(path)


def test_a_dumps_own_figures_come_before_the_tables():
    own = parse_device(UNLISTED)
    assert (own.memory_gib, own.single_teraflops, own.half_teraflops, own.memory_gb_per_second) == (10, 200, 400, 2000)
    listed = parse_device(UNLISTED.replace("Z1", "L4"))
    assert (listed.name, listed.half_teraflops, listed.double_teraflops) == ("l4", 400, 0.47)
    assert parse_device(UNLISTED.replace("matrix_unit", "other_unit")) is None


@pytest.mark.parametrize("sample", ["gpu_cond_residuals", "tpu_scan_residuals"])
def test_only_kernels_take_time(sample):
    timeline = hloscope.load(SAMPLES / sample)._explanation.timeline
    clock, steps = TimeModel(timeline, device_named("h100")), timeline.schedule.steps
    idle = [at for at, step in enumerate(steps) if step and step.opcode in ("conditional", "while", "async-done")]
    assert idle
    assert clock.of_steps(idle) == 0 < clock.total_seconds


def test_f64_has_its_own_rate():
    half, single, double = (product_seconds(device_named("h100"), 1e12, kind) for kind in ("bf16", "f32", "f64"))
    assert (single / half, double / half) == pytest.approx((989 / 495, 989 / 67))


@pytest.mark.parametrize(("share", "doubt"), [(1.05, "may not fit"), (0.95, "may fit"), (1.5, None), (0.5, None)])
def test_a_planned_verdict_near_the_budget_says_so(explanation, share, doubt):
    budget_bytes = int(share * explanation.timeline.allocated_bytes)
    assert not fit_one(explanation, budget_bytes, None).is_within_error
    planned = replace(explanation, record=replace(explanation.record, target="h100"))
    answer = fit_one(planned, budget_bytes, None)
    shown = " ".join(as_text(fit_parts(answer)).split())
    assert (answer.target, answer.fits, answer.is_within_error) == ("h100", share > 1, doubt is not None)
    assert "(planned for h100)" in shown and re.findall(r"so a real run ([a-z ]+)", shown) == ([doubt] if doubt else [])


def test_xlas_own_limit_is_offered_only_over_budget(explanation):
    def offers(budget_bytes):
        answer = fit_one(explanation, budget_bytes, None)
        assert "memory_limit" not in [lever.lever for lever in answer.plan]
        return [lever.how for lever in answer.levers if lever.lever == "memory_limit"]

    assert "slop_factor=1 " in offers(1 << 30)[0]
    assert offers(4 << 30) == offers(1 << 20) == []


def test_fit_needs_a_budget_or_a_target(cli):
    result = cli("fit", DUMP)
    assert result.status == 2 and "--budget" in result.err
